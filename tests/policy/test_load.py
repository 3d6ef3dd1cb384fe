from pathlib import Path

import pytest

from hotstage.errors import SetupError
from hotstage.policy.load import load_policy
from hotstage.policy.types import Batching, Model, Policy

EXAMPLE = Path(__file__).parents[2] / "deploy/policy.yaml"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "policy.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_policy(path)

    return load


def test_the_example_reads_as_written():
    policy = load_policy(EXAMPLE)
    assert policy.model == Model(served_name="smol", max_context=4096)
    assert policy.classes == {
        "interactive": Batching(max_batch_size=8, max_batch_tokens=128, max_wait_s=0),
        "batch": Batching(max_batch_size=64, max_batch_tokens=256, max_wait_s=0.2),
    }


@pytest.mark.parametrize("content", ["", "# nothing\n", "classes:\n", "classes:\n  batch:\n"])
def test_what_is_left_out_has_its_default(load, content):
    assert load(content) == Policy()


def test_a_model_may_be_just_its_id(load):
    assert load("model: some/model").model == Model(id="some/model")


def test_one_limit_leaves_the_classs_other_defaults(load):
    batch = load("classes: {batch: {batching: {max_batch_size: 3}}}").classes["batch"]
    assert batch == Batching(max_batch_size=3, max_wait_s=0.05)


def test_further_classes_rank_between_the_built_in_two(load):
    classes = load("classes: {batch: {}, voice: {}, code: {}, interactive: {}}").classes
    assert list(classes) == ["interactive", "voice", "code", "batch"]


@pytest.mark.parametrize("duration", ["1500ms", "1500 ms", "1.5s", "1.5 S", "0.025m"])
def test_durations(load, duration):
    policy = load(f"classes: {{batch: {{batching: {{max_wait: {duration}}}}}}}")
    assert policy.classes["batch"].max_wait_s == 1.5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(EXAMPLE.read_text().replace("\n", "\r\n").encode(encoding)) == load_policy(EXAMPLE)


def test_json_reads_the_same(load):
    assert load('{"model": {"max_context": "64"}}') == load("model:\n  max_context: 64")


def test_a_template_is_given_in_place_or_in_a_file_beside_the_policy(load, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert load("model: {chat_template: chat.jinja}").model.chat_template == "{{ messages }}"
    assert load("model: {chat_template: '{{ 1 }}'}").model.chat_template == "{{ 1 }}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: x\nclases: {}", "line 2: clases: unknown key; did you mean classes?"),
        ("\nModel: x", "line 2: Model: unknown key; did you mean model?"),
        ("zzz: 1", "the keys here are model, classes, workers"),
        (
            "classes:\n  batch:\n    batching:\n      max_wait: 50",
            "line 4: classes.batch.batching.max_wait: 50 is no duration",
        ),
        (
            "classes:\n  batch:\n    batching: {max_batch_size: 0}",
            "line 3: classes.batch.batching.max_batch_size: Input should be greater than 0",
        ),
        ("classes:\n  My Class: {}", "line 2: classes.My Class: a class's name"),
        ("workers: {kv_tokens: true}", "workers.kv_tokens: Input should be a valid integer"),
        ("workers: {kv_tokens: 15}", "workers.kv_tokens: Input should be greater than or equal"),
        ("- model", "line 1: the file: expected keys with values"),
        ("model: a\nmodel: b", "line 2: not valid YAML: found duplicate key"),
        ("classes:\n\tbatch: {}", "line 2: not valid YAML"),
        ("model: {chat_template: gone.jinja}", "model.chat_template: cannot read"),
        ("model: café".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_an_error_is_one_line_that_says_where_and_why(load, content, message):
    with pytest.raises(SetupError) as error:
        load(content)
    assert message in str(error.value)
    assert "policy.yaml" in str(error.value)
    assert "\n" not in str(error.value)
