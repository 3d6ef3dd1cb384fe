"""Checks the flags that say who may call, and over what."""

import os
import secrets
import ssl

from hotstage.errors import SetupError
from hotstage.launch.options import Options
from hotstage.policy.access import ADMIN_KEY_VARIABLE, KEY_VARIABLE, Access, is_loopback
from hotstage.policy.readers import api_key_digest
from hotstage.settings import Tls

SECRET_VARIABLE = "HOTSTAGE_CLUSTER_SECRET"


def find_access(options: Options) -> Access:
    is_exposed = not is_loopback(options.host)
    return Access(
        key_digest=_digest_of(KEY_VARIABLE),
        admin_key_digest=_digest_of(ADMIN_KEY_VARIABLE),
        needs_keys=is_exposed and not options.allow_anonymous,
        is_exposed=is_exposed,
    )


def cluster_secret() -> str:
    return os.environ.get(SECRET_VARIABLE) or secrets.token_hex(32)


def _digest_of(variable: str) -> str | None:
    try:
        return api_key_digest(os.environ[variable]) if variable in os.environ else None
    except ValueError:
        message = f"{variable} must be one key: ASCII, with no spaces. Correct it, or unset it."
        raise SetupError(message) from None


def check_tls(options: Options) -> Tls | None:
    certificate, key = options.tls_cert, options.tls_key
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise SetupError("TLS needs both --tls-cert and --tls-key. Give the other too.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SetupError(
            f"Cannot use {certificate} and {key} for TLS ({error.strerror}). Give a PEM "
            "certificate, and its own key in PEM with no password."
        ) from None
    return Tls(certificate=certificate.absolute(), key=key.absolute())
