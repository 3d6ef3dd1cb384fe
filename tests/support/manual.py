"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter

from hotstage.config.policy.load import parse_config
from hotstage.launch.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their Python is Hotstage's own source, and not a caller's program.
CONTRIBUTORS_PAGES = ("adding-a-model", "contributing")


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(language, starting=""):
    """As parameters of a test."""
    return [
        pytest.param(block, id=page.stem)
        for page in PAGES
        for block in blocks_of(page, language)
        if block.startswith(starting)
        if language != "python" or page.stem not in CONTRIBUTORS_PAGES
    ]


def assert_is_accepted(text):
    """An example in YAML is a policy, or a Ray Serve config."""
    if applications := yaml.safe_load(text).get("applications"):
        arguments = applications[0]["args"]
        options = TypeAdapter(Options).validate_python(arguments)
        assert all(hasattr(options, name) for name in arguments)
    else:
        assert parse_config(text.encode(), ROOT / "policy.yaml")
