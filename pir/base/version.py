"""The version of the package. `pyproject.toml` reads it from here."""

VERSION = "0.2.0"
