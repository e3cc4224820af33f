"""Hooks for MkDocs, which make the site from the same Markdown that the repository shows.

The README, the changelog and CONTRIBUTING.md lie outside `docs/`, and so do the source files that pages link to. They become
pages here, and links follow them.
"""

from __future__ import annotations

import posixpath
import re
import shutil
import tempfile
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
OUTER_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
LANGUAGES = {".py": "python", ".c": "c", ".rs": "rust"}
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"
"""A listing repeats its words so often that it would come before the pages that explain them."""
CODE_OR_LINK = re.compile(r"(?ms)^ *```.*?^ *```$|`[^`\n]*`|\]\((?!\w+:)(?P<target>[^)#\s]+)")

_staged = tempfile.TemporaryDirectory()


@event_priority(100)  # before mkdocstrings reads its settings
def on_config(config: MkDocsConfig) -> None:
    """mkdocstrings cannot follow the package mapping, so it reads a copy that is laid out as an install is."""
    package = Path(_staged.name, "pir")
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "pir", package)
    for folder in ("dialects", "passes", "executor"):
        shutil.copytree(ROOT / folder, package / folder)
    config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = [_staged.name]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, page in OUTER_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    linked = {
        _path_of(match["target"], page)
        for page in files.documentation_pages()
        for match in CODE_OR_LINK.finditer(page.content_string)
        if match["target"]
    }
    for path in sorted(filter(_is_listing, linked)):
        language, code = LANGUAGES.get(Path(path).suffix, "text"), (ROOT / path).read_text(encoding="utf-8")
        content = f"{NOT_SEARCHED}# `{path}`\n\n````{language}\n{code}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=content))


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def relink(match: re.Match[str]) -> str:
        if not match["target"]:
            # GitHub needs a bar escaped in a table even within code, and this parser would show the backslash.
            return match[0] if "\n" in match[0] else match[0].replace("\\|", "|")
        path = _path_of(match["target"], page.file)
        if _is_listing(path):
            return f"](source/{path}.md"
        return f"]({OUTER_PAGES.get(path, path.removeprefix('docs/'))}"

    return markdown if page.file.src_uri.startswith("source/") else CODE_OR_LINK.sub(relink, markdown)


def _path_of(target: str, page: File) -> str:
    """Where in the repository a link on `page` leads."""
    return posixpath.normpath(posixpath.join("" if page.src_uri in OUTER_PAGES.values() else "docs", target))


def _is_listing(path: str) -> bool:
    return not path.startswith("docs/") and path not in OUTER_PAGES and (ROOT / path).is_file()
