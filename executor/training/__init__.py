"""Running gradient programs: within a memory limit, and in two halves."""
