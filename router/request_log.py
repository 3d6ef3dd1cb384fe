"""A line of JSON for each request that ends. It holds no prompt, answer or key."""

import json
import logging
import time
from dataclasses import asdict
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from hotstage.router.outcome import Outcome

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20
OLDER_FILES = 3


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._file = RotatingFileHandler(path, maxBytes=MAX_FILE_BYTES, backupCount=OLDER_FILES)

    def write(self, outcome: Outcome) -> None:
        request = outcome.request
        arrived_at = time.time() - (time.monotonic() - request.arrived_at)
        timings = asdict(outcome.timings) if outcome.timings else {}
        line = {
            "version": FORMAT_VERSION,
            "arrived_at": datetime.fromtimestamp(arrived_at, UTC).isoformat(
                timespec="milliseconds"
            ),
            "id": request.id,
            "route": request.route.name,
            "class": outcome.traffic_class,
            "tenant": request.tenant,
            "outcome": outcome.ending,
            "good": outcome.is_good,
            "missed": outcome.missed,
            "prompt_tokens": len(request.prompt_ids),
            "output_tokens": outcome.output_tokens,
            "path": outcome.path,
            "workers": outcome.workers,
        } | {name: round(seconds, 4) for name, seconds in timings.items()}
        self._file.handle(logging.makeLogRecord({"msg": json.dumps(line)}))
