"""Pickled executables of the first layout name the pool's class here."""

from pir.executor.runtime.pool import Pool

__all__ = ["Pool"]
