"""Turns Python functions into programs, by running their syntax trees. docs/jit.md has the rule that it keeps."""

from pir.capture.effects.escape import call_python
from pir.capture.function import JitFunction, jit
from pir.capture.objects import Refusal

__all__ = ["JitFunction", "Refusal", "call_python", "jit"]
