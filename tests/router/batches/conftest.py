import functools

import pytest

from hotstage.router.api import server as front_ends
from hotstage.store.open import open_store
from tests.support.stores import Clock


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The store's, in every router of the test."""
    clock = Clock()
    monkeypatch.setattr(front_ends, "open_store", functools.partial(open_store, clock=clock))
    return clock
