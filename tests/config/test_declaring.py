"""A new key takes one declaration. This makes several in a copy of the code, and nothing else."""

import json
import subprocess
import sys
from pathlib import Path
from shutil import copytree

import pytest
from jsonschema import Draft202012Validator

import hotstage.config

# For each file: the line to find, and what to put before it.
DECLARATIONS = {
    "startup.py": {
        "_TP_SIZES = ": """
from hotstage.config.policy.kinds import list_of
from hotstage.config.policy.quantities import SIZE

@dataclass(frozen=True, kw_only=True)
class Spill:
    disk_bytes: Annotated[int, Key(SIZE)] = 0
""",
        "    kv_transport: ": '''    spill: Annotated[Spill | None, Key(section(Spill))] = None
    """Where spare KV goes."""''',
        "    embeddings: ": (
            "    spares: Annotated[tuple[Model, ...], Key(list_of(section(Model)))] = ()"
        ),
    },
    "types.py": {
        "    scheduling: ": '    mood: Literal["calm", "eager"] = "calm"',
        "    tokens_per_minute: ": "    seats: Annotated[int, Key(planned=True)] = 1",
    },
}
POLICY = {
    "workers": {"spill": {"disk": "2 GB"}, "mood": "Eager"},
    "spares": [{"id": "a/b", "max_context": 64}],
    "tenants": {"acme": {"seats": 3}},
}
SCRIPT = """
import json, sys
from pathlib import Path
from types import SimpleNamespace

import hotstage.config
hotstage.config.__path__ = [sys.argv[1]]

from hotstage.config.policy.describe import describe
from hotstage.config.policy.load import load_config, parse_config
from hotstage.config.policy.schema import policy_schema
from hotstage.errors import SetupError
from hotstage.tools.plan.keys import unused_keys

config = parse_config(sys.argv[2].encode(), Path("policy.yaml"))
try:
    parse_config(b"workers:\\n  mood: egaer", Path("policy.yaml"))
except SetupError as error:
    refusal = str(error)
print(json.dumps({
    "values": [config.startup.workers.spill.disk_bytes, config.startup.spares[0].max_context,
               config.policy.workers.mood, config.policy.tenants["acme"].seats],
    "refusal": refusal,
    "schema": policy_schema(),
    "check": " ".join(describe(config).split()),
    "need_restart": load_config(None).startup.differences(config.startup),
    "unused": list(unused_keys(config, SimpleNamespace(model=None))),
}))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    copy = copytree(Path(hotstage.config.__file__).parent, tmp_path_factory.mktemp("a") / "config")
    for name, declarations in DECLARATIONS.items():
        source = (copy / "policy" / name).read_text()
        for line, declaration in declarations.items():
            assert source.count(f"\n{line}") == 1
            source = source.replace(f"\n{line}", f"\n{declaration}\n{line}")
        (copy / "policy" / name).write_text(source)
    command = [sys.executable, "-c", SCRIPT, copy, json.dumps(POLICY)]
    return json.loads(subprocess.check_output(command))


def test_a_declared_key_is_read_and_its_errors_have_a_line(outcome):
    assert outcome["values"] == [2 * 10**9, 64, "eager", 3]
    assert "line 2: workers.mood: unknown value egaer; did you mean eager?" in outcome["refusal"]


def test_it_is_in_the_schema_with_its_help(outcome):
    validator = Draft202012Validator(outcome["schema"])
    assert validator.is_valid(POLICY)
    assert not validator.is_valid({"workers": {"spill": {"disk": 2}}})
    workers = outcome["schema"]["$defs"]["WorkersSection"]["properties"]
    assert workers["spill"]["description"] == "Where spare KV goes."


@pytest.mark.parametrize(
    "words", ["spill disk 2GB", "mood eager", "spares id a/b, max_context 64", "no keys, seats 3"]
)
def test_check_prints_it(outcome, words):
    assert words in outcome["check"]


def test_the_type_that_holds_it_decides_whether_an_edit_needs_a_restart(outcome):
    assert outcome["need_restart"] == ["workers.spill", "spares"]


def test_a_plan_names_it_as_unused_unless_it_is_declared_as_planned(outcome):
    assert outcome["unused"] == ["workers.spill", "spares", "workers.mood"]
