"""The page while its server is out of reach, hung or restarted."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.server import serve, wait_until
from tests.support.streams import proxy_to, rest
from tests.web.page import generate_with, line, send, tile


@pytest.fixture
def proxy(tiny):
    with proxy_to(tiny) as running:
        yield running


@pytest.fixture
def page(visit, proxy):
    """The live view, with one line in its stream and one pinned."""
    page = visit(f"{proxy.url.replace('ws', 'http', 1)}/#live", outages=True)
    send(page, "Pin", "keep this")
    send(page, "Feed", "a secret")
    expect(line(page, "a secret")).to_have_class("window")
    return page


def switch(proxy, server):
    proxy.server = server
    proxy.cut_all()


def streams(server):
    return rest(server, "GET").json()["data"]


def test_a_stream_is_resumed_without_losing_or_repeating_anything(page, proxy, tiny):
    [before] = streams(tiny)
    generate_with(page, ignore_eos=True, max_tokens=None)
    send(page, "Chat", "Go on")
    expect(page.locator("#lines .text").last).not_to_be_empty()
    switch(proxy, None)
    expect(page.locator("#reconnecting")).to_be_visible()
    expect(page.locator("#lines")).to_have_css("opacity", "0.3")
    page.get_by_role("button", name="Stop reply").click()
    send(page, "Feed", "typed meanwhile")
    switch(proxy, tiny)
    expect(line(page, "typed meanwhile")).to_have_class("window")
    expect(page.locator("#lines .ending:visible")).to_have_text("stopped")
    expect(page.locator(".notice:visible")).to_have_count(0)
    [after] = streams(tiny)
    assert after["stream_id"] == before["stream_id"]
    expect(tile(page, "Position")).to_have_text(f"{after['position']:,}")


def test_an_erasure_is_claimed_only_once_it_has_happened(page, proxy, tiny):
    switch(proxy, None)
    page.get_by_role("button", name="Erase stream").click()
    expect(page.locator("#live-problem")).to_contain_text("not confirmed")
    expect(line(page, "a secret")).to_contain_text("not yet erased")
    assert len(streams(tiny)) == 1
    switch(proxy, tiny)
    expect(page.locator("#live-status")).to_contain_text("has erased")
    assert not streams(tiny) and "a secret" not in page.content()


def test_leaving_the_page_erases_its_stream(page, tiny):
    page.reload()
    wait_until(lambda: not streams(tiny), timeout=30)


def test_a_restart_with_a_key_asks_for_it_and_ends_the_stream(page, proxy, tiny_model):
    with serve("--api-key", "new", "--threads", 1, model=tiny_model) as successor:
        switch(proxy, successor)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("new\n")
        expect(page.locator("#live-problem")).to_contain_text("has ended")
        expect(page.locator(".lines .state")).to_have_text(["stream ended"] * 4)
        page.get_by_role("button", name="Erase stream").click()
        expect(page.locator("#live-status")).to_contain_text("does not know the stream")
        send(page, "Feed", "afresh")
        expect(line(page, "afresh")).to_have_class("window")


def test_a_hung_server_shows_as_an_outage_and_leaves_a_gap(visit, tiny):
    page = visit(f"{tiny.url}/#node", outages=True)
    chart = page.locator("#node-queue path.window")
    expect(chart).to_have_attribute("d", re.compile("L"))
    tiny.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#trouble")).to_contain_text("does not answer")
        expect(page.locator("#node-tiles")).to_have_css("opacity", "0.3")
        page.get_by_role("link", name="Simulator").click()
    finally:
        tiny.process.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_hidden()
    page.get_by_role("link", name="Node").click()
    expect(page.locator("#node-tiles")).to_have_css("opacity", "1")
    expect(chart).to_have_attribute("d", re.compile("^M.*L.*M"))
