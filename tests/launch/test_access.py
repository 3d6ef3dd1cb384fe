"""What `hotstage serve` demands before it listens. Nothing here listens."""

import pytest

from hotstage.config.policy.names import key_digest
from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.launch.security import check_tls, find_access
from tests.support.timed import policy
from tests.support.tls import save_certificates

KEYED = "tenants: {acme: {api_keys: sk-acme}}"


def in_force(text="{}", api_key=None, **options):
    with pytest.MonkeyPatch.context() as environment:
        if api_key is not None:
            environment.setenv("HOTSTAGE_API_KEY", api_key)
        return find_access(Options(**options)).applied_to(policy(text))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.0.0.5", "example.internal"])
def test_beyond_loopback_it_needs_keys_or_the_flag(host):
    with pytest.raises(SetupError, match=r"Set HOTSTAGE_API_KEY.*--allow-anonymous"):
        in_force(host=host)
    with pytest.raises(SetupError, match="Remove the tenant anonymous"):
        in_force("tenants: {acme: {api_keys: sk-acme}, anonymous: }", host=host)
    assert in_force(host=host, allow_anonymous=True).admits_anonymous
    assert not in_force(KEYED, host=host).admits_anonymous
    assert not in_force(host=host, api_key="sk-one").admits_anonymous


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_on_loopback_it_needs_none(host):
    assert in_force(host=host).admits_anonymous


def test_the_key_from_the_environment_is_the_default_tenants_unless_another_lists_it():
    tenants = in_force("tenants: {default: {weight: 3}}", api_key="sk-one\n").tenants
    assert (tenants["default"].key_digests, tenants["default"].weight) == (
        (key_digest("sk-one"),),
        3,
    )
    assert list(in_force(KEYED, api_key="sk-acme").tenants) == ["acme"]
    for unusable in ("sk-one sk-two", " ", ""):
        with pytest.raises(SetupError, match="HOTSTAGE_API_KEY must be one key"):
            in_force(api_key=unusable)


def test_a_certificate_needs_its_own_key(tmp_path):
    authority, certificate, key = save_certificates(tmp_path)
    with pytest.raises(SetupError, match="needs both"):
        check_tls(Options(tls_cert=certificate))
    with pytest.raises(SetupError, match="No such file"):
        check_tls(Options(tls_cert=certificate, tls_key=tmp_path / "missing.pem"))
    with pytest.raises(SetupError, match="its own key"):
        check_tls(Options(tls_cert=authority, tls_key=key))
