from pathlib import Path

import pytest

from hotstage.policy.load import parse_policy
from hotstage.router.classify import Classifier, Envelope
from hotstage.router.request import ApiError

POLICY = b"""
classes: {long-form: {}}
tenants:
  acme: {api_keys: [acme-key]}
  lab: {weight: 2}
routes:
  - {name: keyed, match: {api_key: vip-key}}
  - {name: for-acme, match: {tenant: acme, stream: true}}
  - {name: voice, match: {header: {x-app: [voice, phone], x-version: 2}}}
  - {name: inline, match: {endpoint: completions, min_prompt_tokens: 5, max_prompt_tokens: 9}}
  - {name: priority, match: {service_tier: priority}}
  - {name: hidden}
"""
ACME = {"authorization": "Bearer acme-key"}
VIP = {"authorization": "Bearer vip-key"}
VOICE = {"x-app": "Phone", "x-version": "2"}


@pytest.fixture
def classifier():
    return Classifier(parse_policy(POLICY, Path("policy.yaml")))


def envelope(**fields):
    plain = {"endpoint": "chat", "route_name": None, "service_tier": None, "stream": False}
    return Envelope(**(plain | {"headers": {}} | fields))


def route_name(classifier, prompt_tokens=1, **fields):
    request = envelope(**fields)
    return classifier.route(request, classifier.tenant(request), prompt_tokens).name


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, "anonymous"),
        (ACME, "acme"),
        ({"authorization": "bearer  acme-key "}, "acme"),
        (ACME | {"x-tenant": "lab"}, "acme"),
        (VIP | {"x-tenant": "Lab"}, "lab"),
        ({"x-tenant": "ACME"}, "anonymous"),
        ({"x-tenant": "x" * 500}, "x" * 64),
        ({"authorization": "Basic acme-key"}, "anonymous"),
        ({"authorization": "Bearer "}, "anonymous"),
    ],
)
def test_tenant(classifier, headers, expected):
    assert classifier.tenant(envelope(headers=headers)) == expected


def test_an_unlisted_key_is_a_tenant_that_no_header_can_claim(classifier):
    name = classifier.tenant(envelope(headers=VIP))
    assert "vip" not in name
    assert classifier.tenant(envelope(headers=VIP | {"x-tenant": "acme"})) == name
    assert classifier.tenant(envelope(headers={"authorization": "Bearer other"})) != name
    assert classifier.tenant(envelope(headers={"x-tenant": name})) != name


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "interactive"),
        ({"headers": VIP}, "keyed"),
        ({"headers": VIP | VOICE}, "keyed"),
        ({"headers": ACME, "stream": True}, "for-acme"),
        ({"headers": ACME}, "interactive"),
        ({"stream": True}, "interactive"),
        ({"headers": VOICE, "service_tier": "flex"}, "voice"),
        ({"headers": {"x-app": "voice"}}, "interactive"),
        ({"endpoint": "completions", "prompt_tokens": 4}, "interactive"),
        ({"endpoint": "completions", "prompt_tokens": 5}, "inline"),
        ({"endpoint": "completions", "prompt_tokens": 9}, "inline"),
        ({"endpoint": "completions", "prompt_tokens": 10}, "interactive"),
        ({"prompt_tokens": 5}, "interactive"),
        ({"service_tier": "Priority"}, "priority"),
        ({"service_tier": "flex", "headers": {"x-traffic-class": "interactive"}}, "batch"),
        ({"headers": {"x-traffic-class": " Long_Form"}}, "long-form"),
        ({"headers": {"x-traffic-class": "keyed"}}, "interactive"),
        ({"route_name": "hidden", "headers": VOICE}, "hidden"),
        ({"route_name": "Voice"}, "voice"),
        ({"route_name": "batch"}, "batch"),
        ({"route_name": "for-acme", "headers": ACME}, "for-acme"),
        ({"route_name": "keyed", "headers": VIP}, "keyed"),
    ],
)
def test_route(classifier, fields, expected):
    assert route_name(classifier, **fields) == expected


def test_an_unknown_route_is_404_with_the_nearest_name(classifier):
    with pytest.raises(ApiError, match="did you mean voice") as error:
        route_name(classifier, route_name="vioce")
    assert error.value.status == 404


@pytest.mark.parametrize(
    ("name", "headers"), [("keyed", {}), ("keyed", ACME), ("for-acme", {"x-tenant": "acme"})]
)
def test_a_url_does_not_open_another_callers_route(classifier, name, headers):
    with pytest.raises(ApiError, match="kept for certain") as error:
        route_name(classifier, route_name=name, headers=headers)
    assert error.value.status == 403
