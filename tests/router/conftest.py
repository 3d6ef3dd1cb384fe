import pytest

from hotstage.models.checkpoint import open_checkpoint
from tests.support.batches import sdk
from tests.support.chat_formats import save_tagged_model
from tests.support.local import local_cluster


@pytest.fixture
async def cluster(tiny):
    async with local_cluster(tiny) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    return sdk(cluster)


@pytest.fixture(scope="session")
def tagged(tmp_path_factory):
    """A tiny model with a token for each tag of tool calls and thinking."""
    folder = tmp_path_factory.mktemp("tagged")
    save_tagged_model(folder)
    return open_checkpoint(folder, "tagged")


@pytest.fixture(autouse=True)
def give_up_at_once(monkeypatch):
    """No Ray is here to bring a worker back."""
    monkeypatch.setattr("hotstage.router.control.starts.NO_WORKER_TIMEOUT_S", 0)
