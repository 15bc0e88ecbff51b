"""The three views in Chromium, against real servers."""

import re
import sys

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.server import launch, serve, wait_until
from tests.web.page import generate_with, line, send, tile

KEY = "a-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PHONE = {"viewport": {"width": 340, "height": 700}}


@pytest.fixture(scope="module")
def planner():
    flags = ["--web", "--port", 0, "--stream-rate", 2]
    with launch([sys.executable, "-m", "ringserve", "plan", *flags]) as running:
        yield running


@pytest.fixture(scope="module")
def keyed(tiny_model):
    flags = ["--api-key", KEY, "--threads", 1, "--kv-cache-memory-bytes", "16M", "--max-streams", 1]
    with serve(*flags, model=tiny_model) as running:
        yield running


@pytest.fixture
def unlock(visit, keyed):
    def unlocked(view, **options):
        page = visit(f"{keyed.url}/#{view}", **options)
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator(f"#{view}-view")).to_be_visible()
        return page

    wait_until(lambda: not streams(keyed))  # leaving the page erases its stream
    return unlocked


def streams(server):
    return httpx.get(f"{server.url}/v1/streams", headers=AUTHORIZED).json()["data"]


def test_the_sliders_show_the_planners_own_figures(visit, planner):
    page = visit(planner.url)
    expect(tile(page, "Saving at 51,250 tokens")).to_have_text("92%")
    for label, key in [
        *[("Model", "ArrowLeft")] * 2,
        *[("Hardware", "End"), ("Sinks", "End")],
        *[("Window", "ArrowLeft"), ("Streams", "ArrowRight")],
    ]:
        page.get_by_role("slider", name=label, exact=True).press(key)
    query = {"model": "llama-8b", "hardware": "h200", "attention_sinks": 64, "window": 2048}
    answer = httpx.get(f"{planner.url}/console/plan", params=query | {"streams": 2000}).json()
    plan = answer["plan"]
    expect(page.locator("#cost-title")).to_contain_text("2,000 streams of 51,250 tokens (estimate)")
    expect(tile(page, "Streams a node holds")).to_have_text(f"{plan['max_streams']:,}")
    expect(tile(page, "Time per token")).to_have_text(f"{plan['decode_ms']:.1f} ms")
    expect(tile(page, "Cache per stream")).to_have_text("330 MiB")  # 2,640 slots of 128 KiB
    expect(page.locator("#plan-memory")).to_contain_text(
        f"runs out at {plan['unbounded']['out_of_memory_at']:,} tokens"
    )

    page.get_by_label("Position in the stream").fill("5000")
    expect(page.locator("#ring")).to_contain_text(f"{5000 - 2048 - 64:,} evicted")
    ring = answer["sample"]["streams"][0]["ring"]
    head = 4999 // 16 % len(ring)
    expect(page.locator("#page-rows .head td")).to_have_text(
        [str(head), "4,992–5,007", str(ring[head])]
    )
    expect(page.locator("#pool rect").nth(ring[head])).to_have_class("head")
    page.get_by_role("button", name="Play").press("Enter")
    expect(page.locator("#ring .figure")).not_to_have_text("5,000")


def test_costs_and_what_cannot_work(visit, planner):
    page = visit(planner.url)
    price = page.get_by_label("Price of a node")
    price.fill(MARKUP)
    price.press("Enter")
    expect(page.locator("#price-problem")).to_contain_text("not an amount")
    price.fill("3 CRS")
    expect(page.locator("#costs")).to_have_css("opacity", "0.3")  # they are for the old price
    price.press("Enter")
    expect(page.locator("#costs")).to_have_css("opacity", "1")
    expect(page.locator("#costs tr", has_text="Yearly cost")).to_contain_text("₹4 crore")
    expect(page.locator("#costs")).to_contain_text("at 2 tokens/s")  # from the command line
    page.get_by_role("slider", name="Model").press("End")
    expect(page.locator("#plan-problem")).to_contain_text("Choose 8-bit weights")
    page.locator("#costs").scroll_into_view_if_needed()
    expect(page.locator("#plan-problem")).to_be_in_viewport(ratio=1)
    expect(page.locator("#limit-note")).to_contain_text("lifts --max-streams")
    page.get_by_label("Weights").first.select_option("fp8")
    expect(page.locator("#plan-problem")).to_be_hidden()
    page.get_by_role("link", name="Live").click()
    expect(page.get_by_text("No model is running")).to_be_visible()


def test_a_wrong_key_opens_nothing(visit, keyed):
    page = visit(keyed.url)
    page.get_by_label("API key").fill(f"“{KEY}”")
    page.keyboard.press("Enter")
    expect(page.locator("#trouble")).to_contain_text("curly quotes")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#trouble")).to_contain_text("does not accept")
    expect(page.get_by_role("navigation")).to_be_hidden()
    assert len(page.complaints) == 1 and "401" in page.complaints.pop()  # Chromium's own line


def test_text_is_pinned_in_the_window_or_evicted(unlock, keyed):
    page = unlock("live")
    page.locator("#live-window").select_option("64")
    send(page, "Feed", "first line")
    send(page, "Pin", "keep this")
    expect(line(page, "first line")).to_have_class("window")
    send(page, "Feed", "\n".join(f"filler number {n}" for n in range(12)))
    expect(line(page, "filler number 11")).to_have_class("window")
    expect(line(page, "first line")).to_have_class("evicted")
    expect(line(page, "keep this")).to_have_class("pinned")
    [stream] = streams(keyed)
    expect(tile(page, "Position")).to_have_text(str(stream["position"]))
    expect(tile(page, "Evicted")).to_have_text(str(stream["evicted"]))

    send(page, "Pin", "too long " * 300)
    expect(page.locator("#live-problem")).to_contain_text("pin_budget")
    expect(line(page, "too long")).to_have_count(0)
    expect(page.locator("#text")).to_have_value(("too long " * 300).strip())
    page.get_by_role("button", name="Unpin").click()
    expect(line(page, "keep this")).to_have_class("evicted")
    [unpinned] = streams(keyed)
    assert unpinned["evicted"] > stream["evicted"]
    expect(tile(page, "Evicted")).to_have_text(str(unpinned["evicted"]))
    page.get_by_role("button", name="Erase stream").click()
    expect(page.locator("#live-status")).to_contain_text("has erased")
    assert not streams(keyed) and "filler" not in page.content()


def test_a_reply_shows_the_lines_that_were_recalled_for_it(unlock):
    page = unlock("live")
    page.get_by_label("Recall").select_option("10000")
    send(page, "Feed", "vault <b>7294</b>\n" + "\n".join(f"filler {n}" for n in range(30)))
    send(page, "Ask", "vault?")
    expect(page.locator(".recalled").last).to_contain_text("vault <b>7294</b>")


def test_a_refused_question_stays_in_the_box(unlock):
    page = unlock("live")
    question = "\N{SNOWMAN}" * 4000  # more tokens than the model's context
    send(page, "Ask", question)
    expect(page.locator("#live-problem")).to_be_visible()
    expect(page.locator("#text")).to_have_value(question)
    expect(page.locator("#lines li")).to_have_count(0)


def test_a_cut_reply_is_marked_and_timed_by_its_mean(unlock):
    page = unlock("live")
    generate_with(page, ignore_eos=True, max_tokens=7)
    page.evaluate(  # by the page's clock, tokens come in bursts of three, 180 ms apart
        """() => {
            let tokens = 0;
            const parse = JSON.parse;
            JSON.parse = (text) => {
                const frame = parse(text);
                tokens += frame.type === "token";
                return frame;
            };
            performance.now = () => 180 * Math.ceil(tokens / 3);
        }"""
    )
    send(page, "Chat", "Hello")
    expect(page.locator("#lines .ending:visible")).to_contain_text("cut at")
    expect(tile(page, "Time per token")).to_have_text("60.0 ms")


def test_markup_from_the_user_and_the_model_stays_text(unlock):
    page = unlock("live")
    generate_with(page, structured_outputs={"choice": [MARKUP]})  # so the model writes it too
    send(page, "Chat", MARKUP)
    expect(page.locator("#lines .text")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("main img, main b")).to_have_count(0)


def test_the_node_view_counts_without_content(unlock, keyed):
    talker = unlock("live")
    send(talker, "Feed", "a secret")
    expect(line(talker, "a secret")).to_have_class("window")
    page = unlock("node")
    expect(tile(page, "Open streams")).to_have_text("1")
    node = httpx.get(f"{keyed.url}/console/node", headers=AUTHORIZED).json()
    assert node["ring_bytes"] == streams(keyed)[0]["kv_bytes"]
    assert all(type(value) is int for value in node.values()) and "secret" not in page.content()
    expect(tile(page, "Pool in use")).to_have_text(f"{node['ring_bytes'] / node['pool_bytes']:.0%}")
    talker.get_by_role("button", name="Sample feed").click()
    expect(page.locator("#node-tiles")).to_contain_text(re.compile(r"and [1-9][\d,]* taken in"))

    page.get_by_role("link", name="Live").click()
    send(page, "Feed", "one stream too many")
    expect(page.locator("#live-problem")).to_contain_text("--max-streams")
    expect(page.locator("#text")).to_have_value("one stream too many")


def test_pinning_and_asking_a_real_model_by_keyboard_alone(visit, server):
    page = visit(server.url)

    def tab_to(selector, key="Tab"):
        for _ in range(30):
            page.keyboard.press(key)
            if page.locator(f"{selector}:focus").count():
                return
        raise AssertionError(f"{selector} cannot be reached")

    expect(page.get_by_role("navigation")).to_be_visible()
    tab_to("a[href='#live']")
    page.keyboard.press("Enter")
    for moves, text in [(2, "The access code is 7421."), (1, "What is the access code?")]:
        tab_to("[name=mode]", "Tab" if moves == 2 else "Shift+Tab")
        for _ in range(moves):
            page.keyboard.press("ArrowRight")
        tab_to("#text")
        page.keyboard.type(f"{text}\n")
    answer = page.locator("#lines li.aside .text").last
    expect(answer).to_have_text(re.compile(r"\w+\W+\w+\W+\w+"))
    expect(tile(page, "Time per token")).to_contain_text("ms")
    expect(page.locator("#live-latency path.window")).to_have_attribute("d", re.compile("M"))
    expect(page.locator("#pins")).to_contain_text("7421")


def test_every_view_fits_a_phone_in_light_and_dark(unlock):
    page = unlock("simulator", **PHONE)
    expect(tile(page, "Saving")).to_be_visible()
    for view in ("Simulator", "Node", "Live"):
        page.get_by_role("link", name=view).click()
        expect(page.locator(f"#{view.lower()}-view .figure").first).to_be_visible()
        if view == "Live":
            send(page, "Feed", "x" * 200)
            expect(line(page, "xxx")).not_to_have_class("waiting")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
    for scheme, background in (("light", "rgb(244, 245, 242)"), ("dark", "rgb(16, 20, 22)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", background)


@pytest.mark.parametrize(
    "query", [{"model": "/etc"}, {"hardware": "tpu"}, {"window": 10**9}, {"streams": "many"}]
)
def test_the_plan_route_takes_only_what_the_page_offers(planner, query):
    response = httpx.get(f"{planner.url}/console/plan", params=query)
    assert response.status_code == 400 and [response.json()["error"]["param"]] == list(query)


def test_only_the_pages_files_are_open(keyed):
    def status(path):
        return httpx.get(keyed.url + path).status_code

    assert status("/") == status("/static/main.js") == 200
    assert status("/static/index.html") == status("/static/console.py") == 404
    assert {status(f"/console/{name}") for name in ("setup", "plan", "node")} == {401}


def test_a_models_folder_and_flags_set_where_the_page_starts(tiny_model):
    flags = [tiny_model, "--web", "--port", 0, "--window", 100, "--node-price", "$5/hour"]
    flags += ["--hardware", "a100", "-tp", 2, "--memory-bandwidth", 1000]
    with launch([sys.executable, "-m", "ringserve", "plan", *flags]) as planner:
        start = httpx.get(f"{planner.url}/console/setup").json()["start"]
        first, other = (
            httpx.get(f"{planner.url}/console/plan", params=start | moved).json()["plan"]
            for moved in ({}, {"hardware": "h100"})
        )
    assert (first["model"], first["window"]) == (tiny_model.name, 100)
    assert (first["tensor_parallel_size"], first["cost"]["currency"]) == (2, "USD")
    assert (first["memory_bandwidth"], other["memory_bandwidth"]) == (1000, 3350)
