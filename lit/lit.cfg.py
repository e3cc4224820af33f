"""Runs each .pir and .mlir file here through pir-opt or xdsl-opt, and FileCheck: `lit lit/`, or `pytest tests/passes/test_lit.py`."""

import atexit
import os
import shlex
import shutil
import sys
import tempfile

import lit.formats

config = globals()["config"]  # lit defines it
config.name = "pir"
config.suffixes = [".pir", ".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = tempfile.mkdtemp(prefix="pir-lit-")
atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)

if "PYTHONPATH" in os.environ:
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]

# The tools of the Python that runs lit, whether or not its environment is activated.
TOOLS = {"pir-opt": "pir.cli.opt", "xdsl-opt": "xdsl.tools.xdsl_opt", "FileCheck": "filecheck.main"}
for tool, module in TOOLS.items():
    command = [sys.executable, "-c", f"import sys; from {module} import main; sys.exit(main())"]
    config.substitutions.append((rf"(?<![\w./-]){tool}(?= )", shlex.join(command).replace("\\", "\\\\")))
