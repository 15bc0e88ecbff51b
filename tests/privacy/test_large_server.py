"""A server with many streams forgets without a full garbage collection, which would stall it."""

from contextlib import ExitStack

import pytest

from ringserve.privacy.verify import memory, paths
from ringserve.privacy.verify.examination import Examination, Traits
from ringserve.privacy.verify.subject import Setup, Subject
from ringserve.server.http.wiper import SMALL_SERVER
from tests.server.api import COMPLETIONS, Api
from tests.support.server import environment, patched, serve, wait_until
from tests.support.streams import Socket, rest

# Objects grow old at once, as they do on a busy server, and each full collection is logged.
COUNTING = """
import gc, sys
if "serve" in sys.orig_argv:
    from ringserve.privacy import process
    process._YOUNG_OBJECTS = 50
    gc.set_threshold(50, 1)
    def note(phase, info):
        if phase == "stop" and info["generation"] == 2:
            print("FULL", file=sys.stderr, flush=True)
    gc.callbacks.append(note)
"""
KEEPING_A_CYCLE = """
    from ringserve.server.openai.response import CompletionResponse
    call = CompletionResponse.__call__
    async def leaky(self, scope, *rest):
        scope["cycle"] = scope
        gc.collect(1)
        await call(self, scope, *rest)
    CompletionResponse.__call__ = leaky
"""


def test_an_erasure_needs_no_full_collection_but_a_cycle_gets_one(tiny_model, tmp_path):
    env = patched(tmp_path, COUNTING + KEEPING_A_CYCLE)
    with serve("--threads", 1, model=tiny_model, env=env) as server, ExitStack() as stack:
        sockets = [stack.enter_context(Socket(server).open()) for _ in range(SMALL_SERVER + 4)]
        rest(server, "DELETE", sockets.pop().id)
        before = server.log().count("FULL")
        sockets[0].generate("ask", text="Why?", max_tokens=3)
        assert sockets[1].call("close")["type"] == "closed"
        for socket in sockets[2:4]:
            assert rest(server, "DELETE", socket.id).json() == {"erased": [socket.id]}
        assert server.log().count("FULL") == before
        with Api(server.url) as api:
            api.ok(COMPLETIONS, prompt="a", max_tokens=1)
        wait_until(lambda: server.log().count("FULL") > before)


@pytest.mark.slow
def test_young_collections_leave_no_copy_on_any_path(tiny_model, tmp_path):
    memory.check_right_to_read()
    never_full = """
    from ringserve.server.http import wiper
    wiper.SMALL_SERVER, wiper._ENDED_PER_OPEN = -1, 1 << 30
"""
    env = environment(**patched(tmp_path, COUNTING + never_full))
    setup = Setup([tiny_model, "--threads", "1", "--kv-cache-memory-bytes", "64M"], None)
    with Subject(setup, tmp_path / "server", env).running() as subject:
        findings = list(Examination(subject, Traits(False, True), "").path_findings(""))
    assert [finding.result for finding in findings] == ["pass"] * len(paths.PATHS), findings
