"""What loading code needs of an operating system. Each file has the same names: `Pages`, `libraries`, `SPELLINGS` and `trim`."""

import sys

if sys.platform == "win32":
    from pir.executor.runtime.systems import windows as system
else:
    from pir.executor.runtime.systems import posix as system

__all__ = ["system"]
