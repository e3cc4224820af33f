"""The disk cache, and the bytes of an artifact that it and compiled files hold."""
