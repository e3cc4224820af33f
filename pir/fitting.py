"""Pickled executables of the first layout name this class."""

from pir.executor.executable import Executable as FittedExecutable

__all__ = ["FittedExecutable"]
