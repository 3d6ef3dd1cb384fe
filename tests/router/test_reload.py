import asyncio

import pytest

from hotstage.config.policy.load import load_config
from hotstage.config.policy.types import Policy
from hotstage.router.runtime import reload

POLL_S = 0.005
ORIGINAL = "routes: [{name: original}]"
EDITED = "routes: [{name: edited}]"


class Follower:
    def __init__(self, path):
        self.path = path
        self.outcomes = asyncio.Queue()
        self.polls = 0
        self.task = None

    def start(self, running=None, apply=None):
        report = self.outcomes.put_nowait
        running = running or load_config(self.path)
        following = reload.follow_policy(self.path, running, apply or report, report)
        self.task = asyncio.create_task(following)

    def save(self, content):
        draft = self.path.with_suffix(".draft")
        draft.write_text(content)
        draft.replace(self.path)

    async def outcome(self):
        return await asyncio.wait_for(self.outcomes.get(), timeout=10)

    async def stays_quiet(self):
        enough = self.polls + 5
        async with asyncio.timeout(10):
            while self.polls < enough:
                await asyncio.sleep(POLL_S)
        return self.outcomes.empty()


@pytest.fixture
async def follower(tmp_path, monkeypatch):
    follower = Follower(tmp_path / "policy.yaml")
    follower.save(ORIGINAL)

    def counted_read(path, read=reload.read_file):
        follower.polls += 1
        return read(path)

    monkeypatch.setattr(reload, "POLL_INTERVAL_S", POLL_S)
    monkeypatch.setattr(reload, "read_file", counted_read)
    yield follower
    follower.task.cancel()
    await asyncio.wait([follower.task])


async def test_an_edit_is_applied_once(follower):
    follower.start()
    assert await follower.stays_quiet()
    follower.save(EDITED + "\nworkers: {scheduling: decode-first}")
    assert await follower.outcome() == load_config(follower.path).policy
    assert await follower.stays_quiet()


async def test_an_edit_made_during_start_up_is_applied_even_if_only_of_rank(follower):
    follower.save("classes: {a: {}, b: {}}")
    running = load_config(follower.path)
    follower.save("classes: {b: {}, a: {}}")
    follower.start(running)
    assert list((await follower.outcome()).classes) == ["interactive", "b", "a", "batch"]


async def test_a_file_that_was_always_blank_is_not_refused(follower):
    follower.save("")
    follower.start()
    assert await follower.stays_quiet()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rutes: []", "line 1: rutes: unknown key"),
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        (None, "Cannot read"),
        (EDITED + "\nmodel: other/model", "model.id needs a restart"),
        ("model: {max_context: 64}", "model.max_context needs a restart"),
        ("workers: {backend: reference}", "workers.backend needs a restart"),
        ("workers: {kv_tokens: 64}", "workers.kv_tokens needs a restart"),
    ],
)
async def test_a_bad_edit_is_refused_once_and_can_be_put_back(follower, content, message):
    running = load_config(follower.path)
    follower.start(running)
    if content is None:
        follower.path.unlink()
    else:
        follower.save(content)
    assert message in await follower.outcome()
    assert await follower.stays_quiet()

    follower.save(ORIGINAL)
    assert await follower.outcome() == running.policy


async def test_a_half_written_file_is_passed_over(follower, monkeypatch):
    looks = iter([b"", b"routes: [{na", b"routes: []"])
    monkeypatch.setattr(reload, "read_file", lambda _: next(looks, EDITED.encode()))
    follower.start()
    assert (await follower.outcome()).routes[0].name == "edited"


async def test_a_moved_link_is_followed_as_in_a_config_map(follower, tmp_path):
    for version, content in [("v1", ORIGINAL), ("v2", EDITED)]:
        (tmp_path / version).mkdir()
        (tmp_path / version / "policy.yaml").write_text(content)
    (tmp_path / "..data").symlink_to("v1")
    follower.path.unlink()
    follower.path.symlink_to("..data/policy.yaml")
    follower.start()
    assert await follower.stays_quiet()

    (tmp_path / "..next").symlink_to("v2")
    (tmp_path / "..next").replace(tmp_path / "..data")
    assert (await follower.outcome()).routes[0].name == "edited"


async def test_it_outlives_a_failure_to_apply(follower):
    def apply(policy):
        if policy.routes:
            raise RuntimeError
        follower.outcomes.put_nowait(policy)

    follower.start(apply=apply)
    follower.save(EDITED)
    assert "could not be applied" in await follower.outcome()
    follower.save("{}")
    assert await follower.outcome() == Policy()
