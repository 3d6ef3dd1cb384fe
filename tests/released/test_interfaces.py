"""What a release's manual showed still works. manual.json was taken from that release.

It has the policies and command lines of its pages, its example policies, each command's flags,
the fields of its /status, and the metrics of its API page with the labels that they had.
"""

import json
import shlex
from pathlib import Path

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

from hotstage.cli.main import app
from tests.support.api import COMPLETE, reply_of
from tests.support.local import local_cluster
from tests.support.manual import assert_is_accepted

MANUAL = json.loads((Path(__file__).with_name("f67b627") / "manual.json").read_text())
# The benchmarks are not promised, and a line that ends in dots is not whole.
COMMAND_LINES = [line for line in MANUAL["commands"] if " bench " not in line and "..." not in line]


def command_and_arguments(line):
    _, name, *arguments = shlex.split(line, comments=True)
    return typer.main.get_command(app).commands[name], arguments


def fields_in(value, path=""):
    """Paths such as `workers[].id`."""
    if isinstance(value, list):
        for item in value:
            yield from fields_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for name, item in value.items():
            field = f"{path}.{name}" if path else name
            yield field
            yield from fields_in(item, field)


@pytest.mark.parametrize("text", MANUAL["policies"], ids=range(len(MANUAL["policies"])))
def test_each_policy_is_still_valid(text, monkeypatch):
    monkeypatch.setenv("APP_KEY", "sk-app")
    assert_is_accepted(text)


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_each_command_line_is_still_accepted(line):
    command, arguments = command_and_arguments(line)
    if arguments:  # A bare name in a sentence may lack what its command requires.
        assert command.make_context(command.name, arguments).args == []


@pytest.mark.parametrize(("line", "flags"), MANUAL["flags"].items(), ids=list(MANUAL["flags"]))
def test_each_command_keeps_its_flags(line, flags):
    command, _ = command_and_arguments(line)
    assert set(flags.split()) <= {flag for parameter in command.params for flag in parameter.opts}


async def test_the_status_keeps_its_fields_and_the_metrics_their_names_and_labels(tiny):
    async with local_cluster(tiny) as cluster:
        await reply_of(cluster, COMPLETE, {"prompt": "Hello", "max_tokens": 5, "ignore_eos": True})
        status = await cluster.get("/status")
        async with cluster.http.get("/metrics") as response:
            families = list(text_string_to_metric_families(await response.text()))
    assert set(MANUAL["status_fields"]) <= set(fields_in(status))

    labels = {}
    for family in families:
        name = f"{family.name}_total" if family.type == "counter" else family.name
        labels[name] = {label for sample in family.samples for label in sample.labels} - {"le"}
    assert MANUAL["metrics"].keys() <= labels.keys()
    for name, earlier in MANUAL["metrics"].items():
        # A metric that had no series when the list was taken has no labels in it.
        assert not earlier or labels[name] == set(earlier), name
