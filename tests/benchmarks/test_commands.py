"""`python -m benchmarks`, as far as it can be tried without measuring anything."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer

from benchmarks import optimizations
from benchmarks.__main__ import bench
from hotstage.config.policy.load import parse_config
from tests.support.manual import PAGES, ROOT

DOCUMENTED = {
    line
    for page in PAGES
    for line in re.findall(r"`python -m benchmarks ([a-z][^`\[]*)`", page.read_text())
}


def run(*words):
    return subprocess.run([sys.executable, "-m", *words], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("line", sorted(DOCUMENTED))
def test_each_documented_command_is_accepted(line):
    name, *arguments = shlex.split(line)
    command = typer.main.get_command(bench).commands[name]
    assert command.make_context(name, arguments).args == []


def test_an_error_is_one_line_with_its_cure():
    result = run("benchmarks", "peers", "ftp://127.0.0.1")
    cure = "error: 'ftp://127.0.0.1' is no URL. Write it as http://127.0.0.1:8000.\n"
    assert (result.returncode, result.stderr) == (1, cure)


def test_the_installed_command_has_no_benchmarks():
    result = run("hotstage", "bench", "engine")
    assert result.returncode == 2
    assert "No such command 'bench'" in result.stderr


@pytest.mark.parametrize("draft", [None, "some/model"])
def test_speculation_can_be_measured_with_a_draft_model_or_without(draft):
    content = json.dumps(optimizations.policy_for(draft)).encode()
    config = parse_config(content, ROOT / "policy.json")
    assert config.startup.model.draft == draft
    assert len(config.policy.routes) == (3 if draft else 2)
