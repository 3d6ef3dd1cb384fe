"""One name stands for one set of weights, in replies and from a batch's first line to its last."""

import json
import shutil
from dataclasses import replace

import pytest

from hotstage.engine.weights.identity import identity_of
from hotstage.models.checkpoint import open_checkpoint
from hotstage.roles import build_core
from hotstage.store.batches import CLAIM_S
from hotstage.worker.links import RouterLinks
from hotstage.worker.loop import Worker
from tests.support.batches import COMPLETE, finish, half_done, ids, once, sdk
from tests.support.local import local_cluster, until
from tests.support.models import HEAD, change_weight
from tests.support.toy import ToyEngine

BODIES = {
    COMPLETE: {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
}


@pytest.fixture
def tuned(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "tuned")
    change_weight(folder, HEAD, 0.5)
    return open_checkpoint(folder, "tuned")


async def test_status_and_every_reply_name_the_weights(tiny, cluster):
    fingerprint, status = f"fp_{identity_of(tiny)}", await cluster.get("/status")
    assert (status["weights"], status["system_fingerprint"]) == (identity_of(tiny), fingerprint)
    for path, body in BODIES.items():
        assert (await cluster.post(path, body))[1]["system_fingerprint"] == fingerprint
        async with cluster.http.post(path, json=body | {"stream": True}) as stream:
            lines = (await stream.text()).splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        heads = [event.get("response", event) for event in events]
        assert {head["system_fingerprint"] for head in heads if "model" in head} == {fingerprint}


@pytest.mark.parametrize("launcher_had_weights", [True, False])
async def test_a_worker_with_other_weights_is_never_used(tiny, caplog, launcher_had_weights):
    def amend(settings):
        unpinned = replace(settings.checkpoint, pinned_identity=None)
        return settings if launcher_had_weights else replace(settings, checkpoint=unpinned)

    async with local_cluster(tiny, amend=amend) as cluster:
        router = cluster.router
        links = await RouterLinks(router.settings.network(), "decode", "127.0.0.1").listen()
        stranger = Worker(ToyEngine(64), links, build_core, weights="other")
        await stranger.start(128)
        cluster.clients.push_async_callback(stranger.stop)
        router.links.open(links.address)
        await until(lambda: router.core.refused)
        assert f"its weights are other, and the model's are {identity_of(tiny)}" in caplog.text
        assert (await cluster.post(COMPLETE, BODIES[COMPLETE]))[0] == 200
        status = await cluster.get("/status")
        assert (len(status["workers"]), status["starting"]) == (2, [])
        assert [worker["weights"] for worker in status["refused_workers"]] == ["other"]
        await stranger.stop()
        await until(lambda: not router.core.refused)


@pytest.mark.parametrize("change", ["weights", "name"])
async def test_a_batch_waits_for_its_own_model(tiny, tuned, tmp_path, clock, caplog, change):
    state_dir, fingerprint = tmp_path / "state", f"fp_{identity_of(tiny)}"
    state_dir.mkdir()
    async with local_cluster(tiny, state_dir=state_dir) as cluster:
        batch = await half_done(cluster, sdk(cluster))
        await cluster.close_front_ends()
        cluster.engines["decode"].gate.set()

    clock.ahead_s = CLAIM_S
    if change == "weights":
        other = local_cluster(tuned, state_dir=state_dir)
        awaited = f"waits for the weights that began it, {fingerprint}"
    else:
        other = local_cluster(
            tiny, state_dir=state_dir, amend=lambda s: replace(s, served_name="b")
        )
        awaited = "waits for the model tiny, but this server has b"
    async with other as cluster:
        batch = await once(sdk(cluster), batch, lambda batch: batch.errors)
        (error,) = batch.errors.data
        assert (batch.status, error.code) == ("in_progress", "model_unavailable")
        assert awaited in error.message
        assert caplog.text.count(error.message) == 1
        assert cluster.engines["prefill"].submitted == 0

    async with local_cluster(tiny, state_dir=state_dir) as cluster:
        batch, output, _ = await finish(sdk(cluster), batch)
    assert (batch.status, batch.errors, ids(output)) == ("completed", None, list(range(6)))
    assert {row["response"]["body"]["system_fingerprint"] for row in output} == {fingerprint}
    assert batch.system_fingerprint == fingerprint
