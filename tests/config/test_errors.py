import pytest

from hotstage.errors import SetupError


def in_class(text):
    return f"classes:\n  batch:\n    {text}"


def in_route(text):
    return f"routes:\n  - name: first\n  - name: second\n    {text}"


@pytest.fixture
def refusal(load):
    def refusal(content):
        with pytest.raises(SetupError) as error:
            load(content)
        assert "policy.yaml" in str(error.value)
        assert str(error.value).isprintable()
        return str(error.value)

    return refusal


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: x\nclases: {}", "line 2: clases: unknown key; did you mean classes?"),
        ("\nModel: x", "line 2: Model: unknown key; did you mean model?"),
        (in_route("class:"), "line 4: routes[1].class: needs a value"),
        (in_route("match:"), "line 4: routes[1].match: needs a value"),
        (in_route("slo: {ttft: }"), "line 4: routes[1].slo.ttft: needs a value"),
        ("tenants:\n  a:\n    api_keys:", "line 3: tenants.a.api_keys: needs a value"),
        ("tenants: {a: {max_class: null}}", "tenants.a.max_class: needs a value"),
        ("\nstore:", "line 2: store: needs a value"),
        ("cors: {origins: [app.example.com]}", "cors.origins[0]: is not an origin"),
        ("cors: {origins: ['https://*.example.com']}", "cors.origins[0]: is not an origin"),
        ("cors: {origins: https://example.com/app}", "cors.origins: is not an origin"),
        ("max_storage: 5", "max_storage: 5 is no size"),
        ("zzz: 1", "the keys here are model, classes, routes, tenants, workers"),
        ('"a\\nb": 1', "a\\nb: unknown key"),
        ("- model", "line 1: the file: expected keys with values"),
        ("model: a\nmodel: b", 'line 2: not valid YAML: found duplicate key "model"'),
        ("classes:\n\tbatch: {}", "line 2: not valid YAML"),
        ("model:\n  id:\u00a0a\n  revision: b", "Line 2 has a no-break space"),
        ("{{a: [b]}: c}", "is not valid YAML"),
        (in_route("match: {stream: ture}"), "match.stream: unknown value ture; did you mean true?"),
        ("model: a\n---\nmodel: b", "line 2: not valid YAML"),
        ("model: café".encode("cp1252"), "Save it as UTF-8"),
        ("\nmodel: {chat_template: gone.jinja}", "line 2: model.chat_template: cannot read"),
        ("model:\n  chat_template: {{ messages }}", "line 2: model.chat_template: expected one"),
        ("workers: {kv_tokens: true}", "workers.kv_tokens: true is not a whole number of 16 or"),
        ("workers: {kv_tokens: 15}", "workers.kv_tokens: 15 is not a whole number of 16 or more"),
        ("workers: {scheduling: decodefirst}", "did you mean decode-first?"),
        ("classes: [batch]", "classes: expected names with values"),
        ("classes:\n  My Class: {}", "line 2: classes.My Class: a name is a lower-case word"),
        ("classes:\n  Batch: {}", "did you mean batch?"),
        ("classes:\n  a-b: {}\n  a_b: {}", "line 3: classes.a_b: reads the same as a-b"),
        ("classes:\n  a: {min_share: 95%}", "line 2: classes.a.min_share: the classes' shares"),
        (in_class("batching: {max_wait: 50}"), "line 3: classes.batch.batching.max_wait: 50 is no"),
        (in_class("batching: {max_batch_size: atuo}"), "(or write auto)"),
        (in_class("batching: {max_batch_size: 0}"), "0 is not a whole number of 1 or more"),
        (in_class("batching: {max_kv_share: 0%}"), "0% is not a share above 0"),
        (in_class("batching: {order: shortst}"), "did you mean shortest?"),
        (in_class("min_share: 5"), "5 is not a share from 0 to under 1, such as 0.05 or 5%"),
        (in_class("slo: 400ms"), "classes.batch.slo: expected `none`, or targets"),
        (in_class("slo: {tpot: 0ms}"), "slo.tpot: a target must be above zero"),
        (in_class("slo: {tpot: -1s}"), "slo.tpot: -1s is no duration"),
        (in_class("slo: {percentile: 0.95}"), "0.95 is not at least 50 and under 100"),
        (in_class("slo: {percentile: 100}"), "100 is not at least 50 and under 100"),
        (in_class("slo: {ttft_per_1k_tokens: 1s}"), "ttft_per_1k_tokens: is added to ttft"),
        (in_class("on_overload: demote"), "line 3: classes.batch.on_overload: demote sends"),
        ("routes: {name: a}", "routes: expected a list"),
        ("routes:\n  - name: a\n  - class: batch", "line 3: routes[1].name: is required"),
        ("routes:\n  - name: a\n  - name: a", "line 3: routes[1].name: an earlier route"),
        ("routes:\n  - name: batch", "line 2: routes[0].name: batch is a class"),
        ("routes:\n- {name: a, match: all}\n- {name: b, match: all}", "line 3: routes[1].match"),
        (in_route("clas: batch"), "line 4: routes[1].clas: unknown key; did you mean class?"),
        (in_route("class: bacth"), "routes[1].class: unknown class bacth; did you mean batch?"),
        (in_route("class: batch\n    on_overload: demote"), "line 5: routes[1].on_overload"),
        (in_route("match: {}"), "routes[1].match: expected `all`, or conditions"),
        (in_route("match: {headers: {a: b}}"), "did you mean header?"),
        (in_route("match: {header: {}}"), "match.header: needs a value"),
        (in_route("match: {header: {x-app: }}"), "match.header.x-app: needs a value"),
        (in_route("match: {header: {a: b, A: c}}"), "match.header.A: reads the same as a"),
        (in_route("match: {stream: true, api_key: }"), "match.api_key: needs a value"),
        (in_route("match: {stream: }"), "match.stream: needs a value"),
        (in_route("match: {tenant: []}"), "match.tenant: needs a value"),
        (in_route("match: {endpoint: completion}"), "match.endpoint: unknown value completion;"),
        (
            in_route("match:\n      endpoint:\n        - chat\n        - chta"),
            "line 7: routes[1].match.endpoint[1]: unknown value chta; did you mean chat?",
        ),
        (in_route("match: {min_prompt_tokens: 9, max_prompt_tokens: 8}"), "no prompt can match"),
        ("tenants: {a: {weight: 0}}", "tenants.a.weight: 0 is not a number of 0.001 or more"),
        ("tenants: {a: {weight: inf}}", "tenants.a.weight: inf is not a number of 0.001 or more"),
        ("tenants: {a: {}, A: {}}", "tenants.A: reads the same as a"),
        ("tenants: {anonymous: {api_keys: [k]}}", "callers with no key"),
    ],
)
def test_an_error_is_one_line_that_says_where_and_why(refusal, content, message):
    assert message in refusal(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "tenants:\n  a: {api_keys: [SECRET]}\n  b:\n    api_keys:\n    - x\n    - SECRET",
            "line 6: tenants.b.api_keys[1]: this key is also a's",
        ),
        ("tenants: {a: {api_keys: [sha256:SECRET]}}", "64 hexadecimal digits"),
        ("tenants: {a: {api_keys: [Bearer SECRET]}}", "leave out `Bearer`"),
        ("tenants: {a: {api_keys: {SECRET}}}", "expected one plain value"),
        ("tenants: {a: {api_keys: x, SECRET}}", "[ ] around a list"),
        ("tenants: {a: {api_keys: [*SECRET]}}", "undefined alias"),
        ("tenants: {a: {api_keys: [!SECRET ]}}", "quote it"),
        ("tenants: {a: SECRET}", "expected keys with values"),
        ("tenants:\n  a: {api_keys: [SECRET]}\n  a: {api_keys: [SECRET]}", "duplicate key"),
        (in_route("match: {api_key:SECRET}"), "a space after each colon"),
    ],
)
def test_an_error_never_shows_an_api_key(refusal, content, message):
    error = refusal(content)
    assert message in error
    assert "secret" not in error.lower()
