import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from hotstage.config.policy.file import Config
from hotstage.config.policy.schema import policy_schema
from hotstage.errors import SetupError

DEPLOY = Path(__file__).parents[2] / "deploy"
SCHEMA = json.loads((DEPLOY / "policy.schema.json").read_text())

SAMPLE = """
model: HuggingFaceTB/SmolLM2-135M-Instruct
classes:
  interactive:
    slo: {ttft: 400ms, tpot: 33ms, max_gap: 250ms, percentile: 95}
    batching: {max_batch_size: auto, max_wait: 0ms}
  batch:
    slo: {completion: 10m}
    batching: {max_batch_size: 128, max_wait: 50ms, order: shortest}
    min_share: 0.05
routes:
  - {name: voice, match: {header: {x-app: voice}}, class: interactive, slo: {ttft: 200ms}}
  - {name: indexing, match: {header: {x-app: indexer}}, class: batch}
"""


def fits_schema(content):
    return Draft202012Validator(SCHEMA).is_valid(YAML(typ="safe").load(content))


def test_the_shipped_schema_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    cure = "Run: python -m hotstage.config.policy.schema > deploy/policy.schema.json"
    assert policy_schema() == SCHEMA, cure


@pytest.mark.parametrize("name", ["chat", "voice", "code-completion", "overnight-summaries"])
def test_an_example_is_valid_and_names_the_schema(load, name):
    content = (DEPLOY / f"{name}.yaml").read_text()
    assert content.startswith("# yaml-language-server: $schema=policy.schema.json\n")
    assert fits_schema(content)
    assert load(content).policy.routes


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        "model: {id: a/b, revision: 1234}",
        "workers: {scheduling: Decode_First}",
        "classes: {a: , b: {slo: none, min_share: 5%}}",
        "{routes: , workers: , cors: {origins: ['*', 'http://localhost:3000/']}}",
        "classes: {a: {slo: {ttft: 0.4 S, tpot: none, completion: 2 Min}}}",
        "classes: {a: {batching: {max_wait: Auto, max_kv_share: 100%}}}",
        "routes: [{name: a, match: all}]",
        "routes: [{name: a, match: {endpoint: /v1/completions, header: {X-V: [2, true]}}}]",
        "tenants: {Acme: {weight: 0.5, api_keys: [k]}}",
    ],
)
def test_the_schema_and_the_loader_both_accept(load, content):
    assert fits_schema(content)
    assert load(content) != Config()


@pytest.mark.parametrize(
    "content",
    [
        "clases: {}",
        "model: {idd: a/b}",
        "classes: {My Class: {}}",
        "classes: {a: {slo: {tftt: 1s}}}",
        "classes: {a: {slo: {ttft: 400}}}",
        "classes: {a: {slo: {ttft: 0.0s}}}",
        "classes: {a: {slo: {ttft: auto}}}",
        "classes: {a: {slo: {percentile: 100}}}",
        "classes: {a: {batching: {max_wait: none}}}",
        "routes: [{name: a, class: }]",
        "cors: {origins: [example.com]}",
        "classes: {a: {batching: {max_batch_size: 0}}}",
        "classes: {a: {batching: {order: shortst}}}",
        "classes: {a: {min_share: 100%}}",
        "routes: [{class: batch}]",
        "routes: [{name: a, match: any}]",
        "routes: [{name: a, match: {}}]",
        "routes: [{name: a, match: {stream: }}]",
        "routes: [{name: a, match: {header: {}}}]",
        "routes: [{name: a, match: {endpoint: []}}]",
        "routes: [{name: a, match: {endpoint: [chta]}}]",
        "tenants: {a: {wieght: 2}}",
    ],
)
def test_the_schema_and_the_loader_both_refuse(load, content):
    assert not fits_schema(content)
    with pytest.raises(SetupError, match="line 1"):
        load(content)
