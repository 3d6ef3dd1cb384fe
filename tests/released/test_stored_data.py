"""What a release stored opens whole. That release's own code wrote the files in its folder.

Never change them to follow the code. The store's database is kept as its SQL dump, and
listed.json is what that release's API said of it.
"""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

from pydantic import TypeAdapter

from hotstage.config.policy.load import load_config
from hotstage.router.api.batches.replies import batch_reply, file_reply
from hotstage.store.batches import LineResult
from hotstage.store.open import open_store
from hotstage.tools.load.traces import read_trace
from hotstage.tools.plan.result import PlanResult
from hotstage.tools.plan.sources import find_profile
from hotstage.tools.report.files import check_saved
from hotstage.tools.sweep.baseline import check_comparable, compare, read_baseline
from hotstage.tools.sweep.options import SweepOptions
from hotstage.tools.sweep.result import Method
from hotstage.tools.sweep.workload import choose_workload

RELEASE = Path(__file__).with_name("f67b627")
TENANT = "KEY-140bedbf9c3f"  # That of the key with which the store was filled.


def stored(name):
    return json.loads((RELEASE / name).read_text())


def only_fields_of(earlier, now):
    """Today's value, without the fields that have been added since."""
    if isinstance(earlier, dict):
        return {name: only_fields_of(value, now[name]) for name, value in earlier.items()}
    if isinstance(earlier, list):
        return [only_fields_of(*pair) for pair in zip(earlier, now, strict=True)]
    return now


def assert_is_whole(opened, name):
    saved_again = TypeAdapter(type(opened)).dump_python(opened, mode="json")
    assert only_fields_of(stored(name), saved_again) == stored(name)


async def text_of(store, file_id):
    return b"".join([chunk async for chunk in store.files.read(file_id)]).decode()


def test_a_request_log_gives_every_request():
    calls = read_trace(RELEASE / "requests.jsonl", load_config(RELEASE / "policy.yaml").policy)
    assert [(c.at_s, c.route, c.tenant, c.prompt_tokens, c.output_tokens) for c in calls] == [
        (0, "interactive", "anonymous", 13, 4),
        (0.054, "voice", "acme", 25, 5),
        (0.168, "batch", "anonymous", 37, 6),
        (0.257, "voice", "acme", 49, 1),
        (0.321, "interactive", "anonymous", 3, 4),  # It was cancelled, so it gets the usual length.
    ]


def test_a_profile_opens_whole():
    assert_is_whole(find_profile(str(RELEASE / "profile.json"), model=None), "profile.json")


def test_a_plan_opens_whole():
    plan = check_saved(stored("plan.json"), PlanResult, RELEASE / "plan.json")
    assert_is_whole(plan, "plan.json")


def test_a_sweep_opens_whole_and_is_a_baseline_for_the_same_flags(tmp_path):
    baseline = read_baseline(RELEASE)
    assert_is_whole(baseline, "sweep.json")

    policy = load_config(RELEASE / "policy.yaml").policy
    options = SweepOptions(
        urls=[], out=tmp_path, axis="concurrency", loads=[1, 4], route="voice", scale_lengths=0.1
    )
    method = Method(
        axis=options.axis,
        workload=choose_workload(options, policy).name,
        backlog=options.backlog,
        route=options.route,
        targets=policy.routes[0].slo.stated(),
    )
    check_comparable(baseline, method, options.loads)
    assert not compare(baseline.curves[0], baseline.curves[0]).is_regression


async def test_a_store_opens_whole_and_its_open_batch_can_be_finished(tmp_path):
    shutil.copytree(RELEASE / "store/contents", tmp_path / "contents")
    with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite")) as database:
        database.executescript((RELEASE / "store/store.sql").read_text())
    listed = stored("store/listed.json")

    async with open_store(None, tmp_path, lambda: listed["at"] + 3600) as store:
        await store.sweep()
        files = [
            file_reply(file) | {"content": await text_of(store, file.id)}
            async for file in store.files.of(TENANT, None, descending=True)
        ]
        batches = [batch_reply(await store.batches.get(TENANT, b["id"])) for b in listed["batches"]]
        assert only_fields_of(listed["files"], files) == listed["files"]
        assert only_fields_of(listed["batches"], batches) == listed["batches"]

        (batch,) = await store.batches.open()
        assert await store.batches.finished_lines(batch) == {1, 2, 3}
        assert await store.batches.claim(batch, "new")
        rest = [
            LineResult(line=n + 1, json=b'{"custom_id": "%d"}' % n, is_error=False)
            for n in (3, 4, 5)
        ]
        await store.batches.record(batch, rest)
        await store.batches.conclude(batch)
        ended = await store.batches.get(TENANT, batch.id)
        rows = (await text_of(store, ended.output_file_id)).splitlines()
    assert [json.loads(row)["custom_id"] for row in rows] == list("012345")
