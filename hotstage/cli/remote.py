"""An operator's calls to a running cluster."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from hotstage.client import RefusedError, base_url, key_headers, needs_a_key
from hotstage.config.policy.access import ADMIN_KEY_VARIABLE
from hotstage.errors import SetupError

TIMEOUT_S = 10.0


def call(typed_url: str, path: str, method: str = "GET") -> Any:
    url = base_url(typed_url)
    headers = key_headers(ADMIN_KEY_VARIABLE) or key_headers()
    request = urllib.request.Request(url + path, headers=headers, method=method)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=TIMEOUT_S) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise needs_a_key(url) from None
        raise SetupError(str(RefusedError(error.read(), error.code))) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise SetupError(
            f"No answer from {url} ({cause}). Start `hotstage serve`, or give its --url."
        ) from None
