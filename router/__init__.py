"""The router: validates and classifies requests, places them, and streams the answers."""

from typing import Any

Json = dict[str, Any]
