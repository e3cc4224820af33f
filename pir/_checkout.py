"""Makes a source checkout importable: there, three subpackages sit beside the `pir` folder, not inside it."""

import sys
from pathlib import Path

_here = Path(__file__).parent
if not (_here / "dialects").is_dir():
    sys.modules["pir"].__path__.append(str(_here.parent))
