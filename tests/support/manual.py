"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(language, starting=""):
    """As parameters of a test."""
    return [
        pytest.param(block, id=page.stem)
        for page in PAGES
        for block in blocks_of(page, language)
        if block.startswith(starting)
    ]
