"""What a test needs from outside the project."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest


def lacking(what):
    """Skip the test, or fail it where everything is meant to be at hand."""
    (pytest.fail if os.environ.get("HOTSTAGE_TEST_NO_SKIPS") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or lacking(f"the program {name}")


def module(name):
    return importlib.util.find_spec(name) or lacking(f"the package {name}")


def data_file(name):
    folder = os.environ.get("HOTSTAGE_TEST_DATA")
    if not (folder and Path(folder, name).is_file()):
        lacking(f"HOTSTAGE_TEST_DATA, a folder that holds {name}")
    return Path(folder, name)
