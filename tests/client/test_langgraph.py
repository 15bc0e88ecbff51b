import asyncio
import gc
from typing import Literal

import httpx
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel
from typing_extensions import TypedDict

from ringserve.client import StreamEndedError, StreamError
from ringserve.client.langgraph import ChatRingserve
from tests.support.server import serve, wait_until

MAX_STREAMS = 4


@pytest.fixture(scope="module")
def tiny_server(tiny_model):
    with serve("--max-streams", MAX_STREAMS, "--threads", 1, model=tiny_model) as running:
        yield running


@pytest.fixture
def model(tiny_server):
    settings = {"window": 64, "max_tokens": 6, "temperature": 0, "max_threads": 2}
    with ChatRingserve(url=tiny_server.url, **settings) as model:
        yield model
    wait_until(lambda: open_streams(tiny_server) == 0)


def open_streams(server):
    return server.metrics()["ringserve:streams_open"]


def thread(name):
    return {"configurable": {"thread_id": name}}


def facts(message, *names):
    return tuple(message.response_metadata[name] for name in names)


def graph_of(*nodes):
    graph = StateGraph(MessagesState)
    graph.add_sequence([(f"node{index}", node) for index, node in enumerate(nodes)])
    return graph.add_edge(START, "node0").compile(checkpointer=InMemorySaver())


def speaking(model):
    return lambda state: {
        "messages": model.invoke([SystemMessage("Be brief."), *state["messages"]])
    }


@tool
def weather(city: Literal["Pune", "Goa"]) -> str:
    """Today's weather."""
    return f"It is 31 degrees in {city}."


def test_a_graph_sends_only_new_messages_and_passes_its_window(model):
    graph = graph_of(speaking(model))
    for turn in range(12):
        state = graph.invoke({"messages": f"Hello world {turn}"}, thread(7))
    replies = state["messages"][1::2]
    assert len({facts(reply, "stream_id", "sent_messages") for reply in replies}) == 1
    assert facts(replies[-1], "evicted") > (64,)
    used = sum(reply.usage_metadata["total_tokens"] for reply in replies)
    assert facts(replies[-1], "sent_messages", "position") == (1, used)


def test_replies_equal_those_of_the_chat_route(server):
    messages = [{"role": "system", "content": "Be brief."}]
    with ChatRingserve(url=server.url, temperature=0, max_tokens=12, window=256) as model:
        for question in ("What is the capital of France?", "And of Italy?"):
            messages.append({"role": "user", "content": question})
            body = {"messages": messages, "temperature": 0, "max_tokens": 12}
            whole = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
            reply = model.invoke(messages, thread("a"))
            assert reply.text == whole["choices"][0]["message"]["content"]
            messages.append({"role": "assistant", "content": reply.text})
    assert "Rome" in reply.text
    assert facts(reply, "sent_messages") == (1,)


@pytest.mark.parametrize(
    "edit",
    [
        lambda history: [HumanMessage("Changed"), *history[1:]],
        lambda history: [history[0], AIMessage("Changed"), history[2]],
        lambda history: [SystemMessage("New"), *history],
        lambda history: history[:1],
        lambda history: history[2:],
    ],
)
def test_an_edited_history_gets_a_new_stream(model, tiny_server, edit):
    first = model.invoke("Hello", thread("a"))
    history = edit([HumanMessage("Hello"), first, HumanMessage("Again")])
    second = model.invoke(history, thread("a"))
    assert facts(second, "stream_id") != facts(first, "stream_id")
    assert second.text == model.invoke(history).text
    assert open_streams(tiny_server) == 1


def test_a_new_stream_gets_only_the_pins_and_a_window_of_a_long_history(model):
    def replay(turns):
        pins = [HumanMessage("Old", additional_kwargs={"pin": pin}) for pin in (True, "a", "a")]
        history = [*pins, *[AIMessage("So it is."), HumanMessage("And what then?")] * turns]
        return facts(model.invoke(history), "sent_messages", "position")

    assert replay(50) == replay(2000)
    assert replay(50)[0] == 2 + 13  # two pins, and 64 tokens at the least
    long_start = [HumanMessage("word " * 50_000), AIMessage("Yes."), HumanMessage("Well?")]
    assert 64 < facts(model.invoke(long_start), "position")[0] < 1000


def test_a_new_stream_can_recall_what_it_was_not_given_to_read(tiny_server):
    filler = [AIMessage("So it is."), HumanMessage("And what then?")] * 50
    history = [HumanMessage("The zebra is called Otto."), *filler, HumanMessage("Which zebra?")]
    with ChatRingserve(url=tiny_server.url, window=128, recall=9000, max_tokens=1) as model:
        sent, recalled = facts(model.invoke(history), "sent_messages", "recalled")
    assert sent < 40 and "Otto" in str(recalled)


@pytest.mark.parametrize(
    ("settings", "is_recalled"),
    [({"recall": 9000}, True), ({"recall": 9000, "recall_tokens": 0}, False), ({}, False)],
)
def test_a_thread_recalls_its_own_evicted_turns(tiny_server, settings, is_recalled):
    with ChatRingserve(url=tiny_server.url, window=128, max_tokens=1, **settings) as model:
        graph = graph_of(speaking(model))

        def recalled(text, name):
            reply = graph.invoke({"messages": text}, thread(name))["messages"][-1]
            return [each["text"] for each in reply.response_metadata["recalled"]]

        for text in ("The zebra is called Otto.", "And so on. " * 40):
            assert recalled(text, "a") == []
        assert recalled("Which zebra?", "b") == []
        assert ("The zebra is called Otto." in recalled("Which zebra?", "a")) == is_recalled


def test_the_least_recently_used_thread_is_closed(model, tiny_server):
    histories = {name: [] for name in "abc"}

    def sent(name):
        histories[name].append(HumanMessage("Hello"))
        histories[name].append(model.invoke(histories[name], thread(name)))
        return facts(histories[name][-1], "sent_messages")[0]

    assert [sent(name) for name in "abacab"] == [1, 1, 1, 1, 1, 3]
    assert open_streams(tiny_server) == 2
    model.close("a")
    assert open_streams(tiny_server) == 1


def test_a_full_server_is_given_room_and_a_forgotten_model_closes_its_streams(tiny_server):
    model = ChatRingserve(url=tiny_server.url, window=64, max_tokens=1, max_threads=99)
    for name in range(MAX_STREAMS + 2):
        model.invoke("Hello", thread(name))
    assert open_streams(tiny_server) == MAX_STREAMS
    del model
    gc.collect()
    wait_until(lambda: open_streams(tiny_server) == 0)


def test_all_ways_of_calling_agree(model):
    expected = model.invoke("Hello").text

    async def others():
        chunks = [chunk.text async for chunk in model.astream("Hello", thread("a"))]
        many = await model.abatch(["Hello"] * 9, [thread(index % 3) for index in range(9)])
        return ["".join(chunks), *(reply.text for reply in many)]

    graph = graph_of(lambda state: {"messages": model.invoke(state["messages"])})
    events = list(graph.stream({"messages": "Hello"}, thread("g"), stream_mode="messages"))
    assert len(events) > 2
    assert "".join(chunk.text for chunk, _ in events) == expected
    assert "".join(chunk.text for chunk in model.stream("Hello")) == expected
    assert asyncio.run(others()) == [expected] * 10


def test_an_abandoned_reply_is_stopped(model, tiny_server):
    endless = {"max_tokens": None, "ignore_eos": True}
    chunks = model.stream("Hello", thread("a"), **endless)
    next(chunks)
    chunks.close()
    wait_until(lambda: open_streams(tiny_server) == 0)

    async def cancel():
        task = asyncio.create_task(model.ainvoke("Hello", thread("a"), **endless))
        await asyncio.to_thread(wait_until, lambda: open_streams(tiny_server) == 1)
        task.cancel()

    asyncio.run(cancel())
    wait_until(lambda: open_streams(tiny_server) == 0)


def test_a_tool_round_trip_stays_on_one_stream(server):
    with ChatRingserve(url=server.url, temperature=0, max_tokens=48, window=512) as model:
        calls = speaking(model.bind_tools([weather], tool_choice="weather"))
        answers = speaking(model.bind_tools([weather], tool_choice="none"))
        graph = graph_of(calls, ToolNode([weather]), answers)
        messages = graph.invoke({"messages": "How warm is Goa?"}, thread("a"))["messages"]
        _, call, result, answer = messages
        assert result.text == f"It is 31 degrees in {call.tool_calls[0]['args']['city']}."
        assert facts(answer, "stream_id", "sent_messages") == (*facts(call, "stream_id"), 1)
        # A new stream is given the call as text, and comes to the same answer.
        assert answers({"messages": messages[:3]})["messages"].text == answer.text


class Verdict(BaseModel):
    action: Literal["buy", "sell"]


class VerdictDict(TypedDict):
    action: Literal["buy", "sell"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
@pytest.mark.parametrize("schema", [Verdict, VerdictDict, Verdict.model_json_schema()])
def test_structured_output(model, schema, method):
    model.max_tokens = 200
    result = model.with_structured_output(schema, method=method).invoke("Well?")
    assert isinstance(result, Verdict if schema is Verdict else dict)
    assert dict(result) in ({"action": "buy"}, {"action": "sell"})


@pytest.mark.parametrize("kept", [False, True])
def test_a_structured_reply_may_join_the_history_or_not(model, kept):
    agent = model.with_structured_output(Verdict, include_raw=True, max_tokens=64)
    first = agent.invoke("Well?", thread("a"))["raw"]
    history = [HumanMessage("Well?"), *[first] * kept, HumanMessage("And now?")]
    second = agent.invoke(history, thread("a"))["raw"]
    assert facts(second, "stream_id", "sent_messages") == (*facts(first, "stream_id"), 1 + kept)


def test_a_structured_reply_that_was_cut_short_is_an_error(model):
    with pytest.raises(StreamError, match="max_tokens"):
        model.with_structured_output(VerdictDict).invoke("Well?")
    result = model.with_structured_output(Verdict, include_raw=True).invoke("Well?")
    assert (result["parsed"], type(result["parsing_error"])) == (None, StreamError)


def test_a_pinned_message_is_not_evicted(model):
    def evicted(**extra):
        history = [HumanMessage("Remember this", additional_kwargs=extra), HumanMessage("x" * 200)]
        return facts(model.invoke(history), "evicted")

    assert evicted(pin=True) < evicted()


def test_an_erasure_is_reported_before_the_history_is_sent_again(model, tiny_server):
    history = [HumanMessage("Hello"), model.invoke("Hello", thread("a")), HumanMessage("Again")]
    httpx.delete(f"{tiny_server.url}/v1/streams").raise_for_status()
    with pytest.raises(StreamEndedError) as caught:
        model.invoke(history, thread("a"))
    assert caught.value.code == "erased"
    assert facts(model.invoke(history, thread("a")), "sent_messages") == (3,)


def test_a_thread_outlives_a_restart_of_the_server(tiny_model):
    with serve("--api-key", "key", model=tiny_model) as first:
        model = ChatRingserve(url=first.url, api_key="key", max_tokens=2)
        history = [HumanMessage("Hello"), model.invoke("Hello", thread("a")), HumanMessage("Again")]
    port = first.url.rpartition(":")[2]
    with serve("--api-key", "key", "--port", port, model=tiny_model), model:
        assert facts(model.invoke(history, thread("a")), "sent_messages") == (3,)


def test_images_are_refused(model):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    with pytest.raises(StreamError, match="Images"):
        model.invoke([HumanMessage([image])])
