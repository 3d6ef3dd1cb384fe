"""Shows what a slow command is doing."""

import sys


def announce(stage: str) -> None:
    print(f"{stage}...", file=sys.stderr, flush=True)
