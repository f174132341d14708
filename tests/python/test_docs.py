"""The pages: their examples run, and their links lead somewhere."""

import functools
import itertools
import re

import pytest
from markdown_it import MarkdownIt

from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """Those that GitHub gives the headings."""
    pairs = itertools.pairwise(tokens(page))
    titles = [title.content for mark, title in pairs if mark.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link within the project."""
    for token in tokens(page):
        for child in token.children or ():
            address = child.attrs.get("href") or child.attrs.get("src")
            if address and "://" not in address:
                name, _, anchor = address.partition("#")
                yield (page.parent / name).resolve() if name else page, anchor


def test_every_link_leads_to_its_file_and_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {file for file, _ in links(ROOT / "README.md")}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python.md",
        "docs/layers.md",
        "docs/hugging-face.md",
        "docs/mamba.md",
        "docs/delta-rule.md",
        "docs/moe.md",
        "docs/deepseek-v4.md",
        "docs/programs.md",
    ],
)
def test_the_examples_run(page, download):
    code = "\n".join(token.content for token in tokens(ROOT / page) if token.info == "python")
    assert code
    if MODEL in code:
        download(MODEL)
    exec(code, {})
