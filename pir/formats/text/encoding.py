"""Bytes to text, however an editor saved them."""

from __future__ import annotations

import codecs
import json

from pir.base.files import check_contents
from pir.errors import LoadError, Place


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("pir.cp1252", _as_windows_1252)


def decode(data: bytes, file: str) -> str:
    """The text, with every line ending in a line feed alone. Like JSON, it starts in ASCII, so JSON's rule fits it."""
    check_contents(data, Place(file))
    text = data.decode(json.detect_encoding(data), errors="pir.cp1252")
    text = text.rstrip("\0\x1a")  # padding, and the end mark of DOS
    if "\0" in text:
        place = Place(file, text.count("\n", 0, text.index("\0")) + 1)
        raise LoadError("a zero byte: this is a damaged or a binary file; a model needs its own suffix", place)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
