"""The builder that users write programs with, and how it takes in other programs."""
