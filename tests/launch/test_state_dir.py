"""A state directory serves one cluster at a time, and no other user."""

import contextlib
import subprocess
import threading
from dataclasses import replace

import pytest

from hotstage import app
from hotstage.cluster import _keep_logs
from hotstage.config.policy.last_good import keep_last_good
from hotstage.errors import SetupError
from hotstage.launch import hosts
from hotstage.launch.options import Options
from hotstage.launch.prepare import prepare
from hotstage.launch.security import owning_state_dir
from tests.support.batches import finish, jsonl, request, sdk, submit
from tests.support.local import local_cluster
from tests.support.server import HOTSTAGE


def open_to_others(*paths):
    return [path for path in paths if path.stat().st_mode & 0o077]


def test_a_second_cluster_is_refused_until_the_first_stops(tmp_path):
    command = [*HOTSTAGE, "serve", "--state-dir", tmp_path, "--config", tmp_path / "missing.yaml"]
    with owning_state_dir(tmp_path):
        second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1
    assert f"Another cluster is using {tmp_path}. Stop it, or give this one" in second.stderr
    with owning_state_dir(tmp_path):
        pass


@pytest.fixture
def start_router(tiny, tmp_path, monkeypatch):
    """Does what the router of a cluster from `build` does first. Its process ends with the test."""
    monkeypatch.setattr(app, "application", lambda settings: settings)

    def start_router(policy="{}", wait_s=0):
        monkeypatch.setattr(hosts, "PREDECESSOR_WAIT_S", wait_s)
        (config := tmp_path / "policy.yaml").write_text(policy)
        args = {"model": str(tiny.folder), "device": "cpu", "state_dir": tmp_path, "config": config}
        app.build(args).for_replica("router")

    with hosts._until_exit:
        yield start_router


def test_the_router_of_a_built_cluster_holds_the_directory(start_router, tmp_path):
    with owning_state_dir(tmp_path), pytest.raises(SetupError, match="Another cluster is using"):
        start_router()
    start_router()
    with pytest.raises(SetupError, match="Another cluster is using"), owning_state_dir(tmp_path):
        pass


def test_it_waits_for_the_router_that_it_replaces(start_router, tmp_path):
    predecessor = contextlib.ExitStack()
    predecessor.enter_context(owning_state_dir(tmp_path))
    threading.Timer(0.3, predecessor.close).start()
    start_router(wait_s=60)
    with pytest.raises(SetupError, match="Another cluster is using"):
        start_router()


def test_with_redis_two_clusters_may_share_it_for_an_upgrade(start_router, tmp_path):
    start_router("store: redis://127.0.0.1/1")  # Nothing connects to it.
    with owning_state_dir(tmp_path):
        start_router("store: redis://127.0.0.1/1")


def test_a_cluster_never_falls_back_on_another_files_policy(tiny, tmp_path):
    def start(name):
        options = Options(
            model=str(tiny.folder), config=tmp_path / name, state_dir=tmp_path, device="cpu"
        )
        return prepare(replace(options, address="auto")).policy

    keep_last_good(b"tenants: {a: }", tmp_path / "first.yaml", tmp_path / "policy.last-good")
    assert list(start("first.yaml").tenants) == ["a"]
    with pytest.raises(SetupError, match=r"second\.yaml"):
        start("second.yaml")


async def test_what_a_cluster_writes_is_closed_to_other_users(tiny, tmp_path):
    state, files = tmp_path / "state", tmp_path / "files"
    files.mkdir(mode=0o755)
    (files / "file-earlier").touch(mode=0o644)
    async with local_cluster(tiny, state_dir=state, files_dir=files) as cluster:
        await finish(sdk(cluster), await submit(sdk(cluster), jsonl([request(1)])))
    assert (state / "requests.jsonl").exists()
    assert not open_to_others(files, *files.rglob("*"), *state.rglob("*"))


async def test_a_folder_with_other_uses_keeps_its_mode(tiny, tmp_path):
    for name in ("file-earlier", "requests.jsonl", "notes.txt"):
        (tmp_path / name).touch(mode=0o644)
    tmp_path.chmod(0o755)
    with owning_state_dir(tmp_path):
        async with local_cluster(tiny, files_dir=tmp_path):
            assert open_to_others(tmp_path, *tmp_path.iterdir()) == [
                tmp_path,
                tmp_path / "notes.txt",
            ]


def test_rays_logs_are_kept_closed(tmp_path):
    logs, kept = tmp_path / "logs", tmp_path / "kept"
    (logs / "serve").mkdir(parents=True)
    (logs / "serve/router.log").touch()
    logs.chmod(0o777)
    _keep_logs(logs, kept)
    assert (kept / "serve/router.log").exists()
    assert not open_to_others(kept, *kept.rglob("*"))
