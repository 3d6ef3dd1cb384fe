"""`hotstage check`."""

import io
import sys
from pathlib import Path

from hotstage.config.policy.describe import describe
from hotstage.config.policy.load import load_config


def check_policy(path: Path) -> None:
    description = describe(load_config(path))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal cannot show all text.
    print(description)
    print("\nThe policy is valid.")
