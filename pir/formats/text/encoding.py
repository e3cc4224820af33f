"""Bytes to text, however an editor saved them."""

from __future__ import annotations

import codecs

from pir.errors import LoadError, Place
from pir.files import check_contents

_MARKS = {  # UTF-32's mark starts as UTF-16's does, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # A program starts with an ASCII character, so the zeros around it give the width and the byte order.
    zeros = tuple(byte == 0 for byte in data[:4])
    if zeros == (False, True, True, True):
        return "utf-32-le"
    if zeros == (True, True, True, False):
        return "utf-32-be"
    return "utf-16-le" if zeros[:2] == (False, True) else "utf-16-be" if zeros[:2] == (True, False) else "utf-8"


def decode(data: bytes, file: str) -> str:
    """The text, with every line ending in a line feed alone."""
    place, encoding = Place(file), _encoding(data)
    check_contents(data, place)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            problem = f"the file starts as {encoding.upper().removesuffix('-SIG')} but is damaged at byte {error.start}"
            raise LoadError(f"{problem}: {error.reason}", place) from None
        text = data.decode("cp1252", errors="replace")
    text = text.rstrip("\0\x1a")  # padding, and the end mark of DOS
    if "\0" in text:
        place = Place(file, text.count("\n", 0, text.index("\0")) + 1)
        raise LoadError("a zero byte: this is a damaged or a binary file; a model needs its own suffix", place)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
