"""What the code generators of both devices share."""
