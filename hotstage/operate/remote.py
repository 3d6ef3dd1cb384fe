"""An operator's calls to a running cluster."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from hotstage.client import RefusedError
from hotstage.errors import SetupError
from hotstage.load.http import checked_url
from hotstage.policy.access import ADMIN_KEY_VARIABLE, KEY_VARIABLE

TIMEOUT_S = 10.0


def call(typed_url: str, path: str, method: str = "GET") -> Any:
    url = checked_url(typed_url).rstrip("/").removesuffix("/v1")
    key = (os.environ.get(ADMIN_KEY_VARIABLE) or os.environ.get(KEY_VARIABLE, "")).strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(url + path, headers=headers, method=method)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=TIMEOUT_S) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise SetupError(f"{url} needs a valid API key. Set {KEY_VARIABLE} to one.") from None
        raise SetupError(str(RefusedError(error.read(), error.code))) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise SetupError(
            f"No answer from {url} ({cause}). Start `hotstage serve`, or give its --url."
        ) from None
