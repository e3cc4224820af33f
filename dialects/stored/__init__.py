"""Programs as they are saved and pickled."""
