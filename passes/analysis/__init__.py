"""Facts about a program that the rewrites share. None of these changes it."""
