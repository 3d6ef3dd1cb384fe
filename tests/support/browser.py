"""A real Chromium that contacts nothing of its own accord."""

import contextlib

from playwright.async_api import async_playwright

from tests.support.needs import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.asynccontextmanager
async def chromium():
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(
            executable_path=program("chromium"), args=QUIET
        ) as browser,
    ):
        yield browser
