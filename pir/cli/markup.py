"""HTML in which text stays text: whatever is not `Markup` is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable

from pir.cli.shell import printable


class Markup(str):
    """Text that is already HTML."""


Content = str | Iterable["Content"]


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    return html.escape(printable(content)) if isinstance(content, str) else "".join(map(_render, content))


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """`name` may end in classes, as in "td.number". An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    texts = {key: value if isinstance(value, str) else f"{round(value, 1):g}" for key, value in attributes.items()}
    listed = "".join(f' {key.replace("_", "-")}="{html.escape(text)}"' for key, text in texts.items())
    return Markup(f"<{name}{listed}>" + ("" if name == "meta" else f"{_render(content)}</{name}>"))


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"
