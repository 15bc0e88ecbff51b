"""Whatever one client sends, every command is answered once and nobody else is harmed."""

import itertools
import json

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from ringserve.protocol.frames import FRAMES
from tests.support.streams import Socket, assert_empty, rest

numbers = st.sampled_from([-1, 0, 1, 383, 384, 2**31, 2**53, 2**64, -(2**63), 10**400, 0.5])
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)
texts = st.text(max_size=20) | st.sampled_from(["<|im_end|>", "tick 1502.30\n" * 60])
names = st.sampled_from(["a", "b"])
sampling = {
    "max_tokens": st.none() | st.integers(0, 40),
    "ignore_eos": st.booleans(),
    "stop": st.sampled_from(["e", "the"]),
    "logprobs": st.integers(0, 3),
    "response_format": st.just({"type": "json_object"}),
}


def frame(kind, optional=None, **required):
    return st.fixed_dictionaries({"type": st.just(kind), **required}, optional=optional or {})


appending = {"pin": st.booleans() | names, "logprobs": st.booleans()}
commands = st.one_of(
    frame("append", appending, text=texts),
    frame("append", text=texts, role=st.sampled_from(["user", "assistant", "tool", "system"])),
    frame("append", appending, token_ids=st.lists(st.integers(0, 383), max_size=50)),
    frame("generate", sampling, seed=st.integers(0, 9)),
    frame("ask", sampling, text=texts, seed=st.integers(0, 9)),
    frame("rewind", keep_tokens=st.integers(0, 10)),
    frame("rewind", keep_chars=st.integers(0, 10)),
    frame("unpin", target=names | st.integers(0, 10)),
)
opens = st.fixed_dictionaries(
    {"format": st.sampled_from(["raw", "chat"]), "window": st.sampled_from([1, 17, 64])},
    optional={
        "attention_sinks": st.integers(0, 5),
        "pin_budget": st.sampled_from([0, 16]),
        "max_rewind": st.sampled_from([0, 8]),
        "acks": st.booleans(),
    },
) | st.just({"window": 128, "archive": 32})


def bystander_step(socket, step):
    position = socket.call("append", token_ids=[10 + step % 300] * 7)["position"]
    return position, socket.generate(max_tokens=3, seed=step)[0]


class Client(RuleBasedStateMachine):
    def __init__(self, server, bystander, transcript):
        super().__init__()
        self.server, self.bystander, self.transcript = server, bystander, transcript
        self.socket = None

    @initialize(options=opens)
    def open(self, options):
        self.socket = Socket(self.server, max_queue=None).open(**options)
        self.ids = itertools.count()
        self.sent = []
        self.unanswered = []

    def transmit(self, command_id, data):
        self.sent.append(data)
        self.unanswered.append(command_id)
        self.socket.raw.send(data)

    @rule(batch=st.lists(commands, min_size=1, max_size=4))
    def send(self, batch):
        for command in batch:
            command_id = next(self.ids)
            self.transmit(command_id, json.dumps(command | {"id": command_id}))

    @rule(command=commands, data=st.data(), value=numbers | anything)
    def send_with_a_wild_field(self, command, data, value):
        fields = sorted(FRAMES[command["type"]].model_fields.keys() - {"type", "id"})
        self.send([command | {data.draw(st.sampled_from([*fields, "unknown"])): value}])

    @rule(data=st.binary(max_size=8) | st.text(max_size=8) | anything.map(json.dumps))
    def send_garbage(self, data):
        self.transmit(None, data)

    @rule(command_id=st.integers(0, 30))
    def cancel(self, command_id):
        self.socket.send("cancel", target=command_id)

    @rule(cut=st.booleans())
    def resume(self, cut):
        old, self.socket = self.socket, Socket(self.server, max_queue=None)
        if cut:
            old.cut()
        accepted = self.socket.resume(old.id, old.seq)["commands_accepted"]
        old.__exit__()
        for data in self.sent[accepted:]:
            self.socket.raw.send(data)

    @rule(patience=st.integers(0, 30))
    def read_every_answer(self, patience):
        for count in itertools.count():
            if not self.unanswered:
                return
            if count == patience:
                for target in self.unanswered:
                    if target is not None:
                        self.socket.send("cancel", target=target)
            reply = self.socket.receive()
            assert reply.get("id") in self.unanswered
            assert reply.get("code") != "engine_error"
            if reply["type"] not in ("token", "tool_call"):
                self.unanswered.remove(reply.get("id"))
            if count % 20 == 0:
                self.socket.send("ack", seq=reply["seq"])

    @rule(options=opens, erase=st.booleans())
    def start_over(self, options, erase):
        if erase:
            assert rest(self.server, "DELETE", self.socket.id).status_code == 200
        else:
            self.read_every_answer(0)
            assert self.socket.call("close")["type"] == "closed"
        self.socket.__exit__()
        self.open(options)

    @rule()
    def bystander_goes_on(self):
        self.transcript.append(bystander_step(self.bystander, len(self.transcript)))

    def teardown(self):
        if self.socket is not None:
            self.socket.__exit__()


def test_no_order_of_frames_harms_a_bystander_or_leaks_a_block(tiny):
    transcript = []
    with Socket(tiny) as bystander:
        bystander.open()
        run_state_machine_as_test(
            lambda: Client(tiny, bystander, transcript),
            settings=settings(
                max_examples=30,
                stateful_step_count=25,
                derandomize=True,
                deadline=None,
                database=None,
                suppress_health_check=list(HealthCheck),
            ),
        )
    with Socket(tiny) as alone:
        alone.open()
        assert transcript
        assert transcript == [bystander_step(alone, step) for step in range(len(transcript))]
    assert_empty(tiny)
