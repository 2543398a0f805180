"""MkDocs hooks that bring what the docs link to, outside docs/, into the site.

The links are written for reading in the repository. Here the README becomes the front page, and
each linked source file or folder becomes a page, so that the site needs no host for the code.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
_DOCS = ROOT / "docs"
_TOP_PAGES = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
_LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#]+")
_LANGUAGES = {".py": "python", ".cu": "cuda", ".cuh": "cuda"}


def _uri_of(path: Path) -> str:
    if path.is_relative_to(_DOCS):
        return path.relative_to(_DOCS).as_posix()
    top = (uri for uri, page in _TOP_PAGES.items() if page == path)
    return next(top, f"source/{path.relative_to(ROOT).as_posix()}.md")


def _listing(path: Path) -> str:
    if path.is_dir():
        language, text = "text", "".join(f"{entry.name}\n" for entry in sorted(path.iterdir()))
    else:
        language, text = _LANGUAGES.get(path.suffix, "cpp"), path.read_text("utf-8")
    unsearched = "---\nsearch: {exclude: true}\n---\n"
    return f"{unsearched}# `{path.relative_to(ROOT)}`\n\n````{language}\n{text}````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for uri, page in _TOP_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(page)))
    linked = {
        (page.parent / link).resolve()
        for page in (*_TOP_PAGES.values(), *_DOCS.rglob("*.md"))
        for link in _LINK.findall(page.read_text("utf-8"))
    }
    for path in sorted(linked):
        if (uri := _uri_of(path)).startswith("source/"):
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=_listing(path), inclusion=hidden))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    folder = _TOP_PAGES.get(uri, _DOCS / uri).parent

    def within_the_site(link: re.Match[str]) -> str:
        return os.path.relpath(_uri_of((folder / link[0]).resolve()), Path(uri).parent)

    return _LINK.sub(within_the_site, markdown)
