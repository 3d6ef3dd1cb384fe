import pytest

from tests.support.local import local_cluster


@pytest.fixture
async def cluster(tiny):
    async with local_cluster(tiny) as cluster:
        yield cluster
