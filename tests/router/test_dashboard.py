from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.local import local_cluster

MARKUP = "<img src=x><b>bold</b>"
POLICY = """
tenants: {app: {api_keys: sk-app}}
routes: [{name: voice, slo: {ttft: 30s, tpot: 1s, max_gap: 30s}}]
"""


async def test_the_page_asks_for_a_key_draws_the_cluster_and_keeps_text_as_text(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOTSTAGE_ADMIN_KEY", "sk-admin")
    (tmp_path / "policy.yaml").write_text(POLICY)
    async with (
        local_cluster(tiny, config=tmp_path / "policy.yaml") as cluster,
        chromium() as browser,
    ):
        expect.set_options(timeout=60_000)
        page, urls, errors = await browser.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(f"{cluster.url}/dashboard")

        await page.get_by_label("API key").fill("sk-wrong")
        await page.get_by_role("button", name="Show the cluster").click()
        await expect(page.get_by_role("status")).to_have_text("That key is not known here.")
        await expect(page.locator("main")).to_be_hidden()
        await page.get_by_label("API key").fill("sk-app")
        await page.get_by_role("button", name="Show the cluster").click()
        await expect(page.locator("#workers tr")).to_have_count(3)

        await page.get_by_label("Prompt").fill(MARKUP)
        await page.get_by_label("Route").select_option("voice")
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator("#timing")).to_contain_text("first token in")
        await expect(page.locator("#routes tr", has_text="voice")).to_contain_text("100%")
        await expect(page.locator("#transfers")).to_contain_text("shm")
        await expect(page.locator("#pools svg")).to_have_count(2)

        cluster.router.refuse_edit(MARKUP)
        await expect(page.get_by_role("status")).to_contain_text("asked with the admin key")
        await page.reload()
        await page.get_by_label("API key").fill("sk-admin")
        await page.get_by_role("button", name="Show the cluster").click()
        await expect(page.get_by_role("status")).to_contain_text(MARKUP)
        await expect(page.locator("img, b")).to_have_count(0)
    assert not errors
    assert all(url.startswith(cluster.url) for url in urls)
