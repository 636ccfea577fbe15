"""The page, in Chromium."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import spendbus
from spendbus.simulator.agents import Team
from tests.support.commands import spendbus as command
from tests.support.dashboard import ABORT, VIEW, Dashboard, chromium
from tests.support.world import World

MARKUP = """<img src=x onerror="document.title='run'">'"&amp;</li>"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def test_a_run_climbs_the_ladder_outlives_the_bus_and_is_aborted(cluster, page, tmp_path):
    calls, team = threading.Semaphore(0), Team()

    def when_allowed(request):
        calls.acquire(timeout=60)
        return team(request)

    with Dashboard(cluster.environment("service")) as web, World(tmp_path) as world:
        page.goto(web.link(ABORT))
        expect(page.locator("#empty")).to_contain_text("spendbus run")
        expect(page.locator("#empty")).to_be_visible()
        assert ABORT not in page.url

        world.script(when_allowed)
        agent = world.start("--budget", 0.32, env=cluster.environment("runner"))
        row, status = page.locator("#live-runs button"), page.get_by_role("status")
        try:
            for count, level, cost in ((6, "info", "$0.18"), (2, "warning", "$0.24"), (2, "critical", "$0.30")):
                calls.release(count)
                expect(row.locator(".badge")).to_have_text(level)
                expect(row.locator(".cost")).to_have_text(f"{cost} / $0.32")
            expect(page.locator("#empty")).to_be_hidden()

            cluster.kill("nats")
            expect(status).to_contain_text("unreachable")
            cluster.start("nats")
            expect(status).to_have_text("Live")
            calls.release()
            expect(row.locator(".badge")).to_have_text("exhausted")
            expect(page.locator("#total")).to_have_text("$0.33")

            for _ in range(3):  # Past the chart's two menus.
                page.keyboard.press("Tab")
            expect(row).to_be_focused()
            page.keyboard.press("Enter")
            expect(page.locator("#moments li")).to_have_text(["info", "warning", "critical", "exhausted"])
            page.keyboard.press("Tab")
            page.keyboard.down("Enter")
            page.keyboard.down("Enter")  # Held down, which confirms nothing.
            page.keyboard.up("Enter")
            expect(page.locator("#abort")).to_have_text("Press again to abort")
            page.keyboard.press("Enter")
            outcome = world.finish(agent)
        finally:
            agent.kill()
            calls.release(100)
        assert (outcome["state"], outcome["reason"]) == ("cancelled", "operator")
        expect(page.locator("#detail .badge")).to_have_text("cancelled")
        expect(page.locator("#abort")).to_be_hidden()
        page.keyboard.press("Escape")
        expect(page.locator("#past-runs .badge")).to_have_text("cancelled")
        expect(row).to_have_count(0)


def test_a_viewer_signs_in_sees_markup_as_text_and_cannot_abort(empty_home, page):
    seen = threading.Event()

    async def work():
        async with spendbus.meter(labels={"team": MARKUP}) as run:
            for model, cost_usd in ((MARKUP, 0.5), (f"{MARKUP}?", None)):
                async with run.call() as call:
                    call.record(model=model, usage={"input_tokens": 1}, cost_usd=cost_usd)
            await asyncio.to_thread(seen.wait, 60)

    with Dashboard({}) as web, ThreadPoolExecutor() as pool:
        assert command("budget", "set", "teams", "--limit", 100, "--per", "team").returncode == 0
        working = pool.submit(asyncio.run, work())
        try:
            page.goto(web.url)
            expect(page.locator("#token")).to_be_focused()
            expect(page.locator("#refused")).to_be_hidden()
            page.keyboard.type("wrong é\n")
            expect(page.locator("#refused")).to_be_visible()
            expect(page.locator("main")).to_be_hidden()
            page.locator("#token").fill(VIEW)
            page.keyboard.press("Enter")

            for place in ("#live-runs", "#legend", "#budget-list"):
                expect(page.locator(place)).to_contain_text(MARKUP)
            page.locator("#by").select_option("label:team")
            page.locator("#live-runs button").click()
            expect(page.locator("#facts")).to_contain_text(f"team={MARKUP}")
            expect(page.locator("#facts")).to_contain_text(f"{MARKUP}?")
            expect(page.locator("#abort")).to_be_hidden()
            assert (page.locator("img").count(), page.title()) == (0, "spendbus")

            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= 360

            with page.expect_event("load"):  # Only the fragment differs.
                page.goto(web.link(ABORT))
            page.locator("#live-runs button").click()
            expect(page.locator("#abort")).to_be_visible()
        finally:
            seen.set()
        working.result()
