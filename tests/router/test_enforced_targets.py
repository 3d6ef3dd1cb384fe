import asyncio

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from playwright.async_api import expect

from hotstage.cli.status import show_status
from hotstage.router.observability.targets import enforced_target_s
from tests.support.api import COMPLETE, reply_of
from tests.support.browser import chromium
from tests.support.local import local_cluster

POLICY = "classes: {interactive: {slo: {ttft: 1ms, ttft_per_1k_tokens: 500s, tpot: 9s}}}"


@given(st.lists(st.tuples(st.floats(0.01, 0.99), st.floats(0.1, 60)), min_size=1), st.booleans())
def test_a_percentile_is_over_its_target_only_if_requests_were_over_theirs(requests, are_late):
    times_s = [(share + 1.0 * are_late) * target_s for share, target_s in requests]
    targets_s = [target_s for _, target_s in requests]
    shown_s = enforced_target_s(times_s, targets_s, 95)
    assert (np.percentile(times_s, 95) > shown_s) == are_late
    assert min(targets_s) - 1e-9 <= shown_s <= max(targets_s) + 1e-9


async def test_status_metrics_and_dashboard_add_what_the_prompt_is_allowed(tiny, tmp_path, capsys):
    (tmp_path / "policy.yaml").write_text(POLICY)
    async with (
        local_cluster(tiny, config=tmp_path / "policy.yaml") as cluster,
        chromium() as browser,
    ):
        page = await browser.new_page()
        await reply_of(cluster, COMPLETE, {"prompt": [5] * 100, "max_tokens": 1})
        await asyncio.to_thread(show_status, cluster.url, watch=False)
        assert "/ 50 s" in capsys.readouterr().out
        metric = b'hotstage_enforced_target_seconds{route="interactive",target="ttft"} 50.001'
        assert metric in cluster.router.metrics.render()

        await page.goto(f"{cluster.url}/dashboard")
        row = page.locator("#routes tr", has_text="interactive")
        await expect(row).to_contain_text("/ 50", timeout=60_000)
        await expect(row.locator(".bad")).to_have_count(0)
