"""HTML in which text stays text: whatever is not `Markup` is escaped."""

from __future__ import annotations

import html
import itertools
import os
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
    """Keeps both ends: the names of a model differ at either."""
    head = (length - 1) // 3
    return text if len(text) <= length else f"{text[:head]}…{text[len(text) - (length - 1 - head) :]}"


def short_labels(names: Iterable[str], length: int) -> dict[str, str]:
    """A label for each name, and never the same for two. It shows where a name differs from those most like it."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(clipped(name, length), []).append(name)
    labels: dict[str, str] = {}
    for label, group in groups.items():
        shared = len(os.path.commonprefix(group))
        for name in group:
            if len(group) > 1 and len(name) > length:
                label = f"…{name[max(shared - length // 3, 0) :][: length - 2]}…"
            numbered = (f"{clipped(label, length - len(f' #{n}'))} #{n}" for n in itertools.count(2))
            labels[name] = next(text for text in itertools.chain([label], numbered) if text not in labels.values())
    return labels
