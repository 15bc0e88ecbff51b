"""The front end and the core are two processes, and neither outlives the other."""

import signal
from concurrent.futures import ThreadPoolExecutor

from tests.parallel.servers import has_ended
from tests.server.api import COMPLETIONS, ENDLESS, Api, error_of
from tests.support.server import patched, serve, wait_until
from tests.support.streams import Socket

REPORT_ZEROING = """
import sys
from ringserve.execution.runner import Runner
def close(self):
    print("pool is zero:", not any(self.read_blocks(range(100))), file=sys.stderr, flush=True)
Runner.close = close
"""


def test_when_the_core_dies_all_work_ends_with_errors_and_the_server_exits(tiny_model):
    with (
        serve(model=tiny_model) as server,
        Api(server.url) as api,
        Socket(server).open() as stream,
        ThreadPoolExecutor() as pool,
    ):
        front_end, core = server.processes()
        assert not core.net_connections("inet")
        stream.call("append", text="Hello")
        stream.send("generate", ignore_eos=True)
        request = pool.submit(api.post, COMPLETIONS, json=ENDLESS)
        wait_until(lambda: server.metrics()["vllm:num_requests_running"] == 2)
        assert server.metrics()["process_resident_memory_bytes"] > 1.2 * front_end.memory_info().rss
        core.kill()
        assert "was killed" in error_of(request.result(), 500)["message"]
        assert stream.until("done")[-1]["code"] == "engine_error"
        assert server.process.wait(60) == 1


def test_when_the_front_end_dies_the_core_zeroes_its_cache_and_exits(tiny_model, tmp_path):
    with (
        serve(model=tiny_model, env=patched(tmp_path, REPORT_ZEROING)) as server,
        Socket(server).open() as stream,
    ):
        front_end, core = server.processes()
        core.send_signal(signal.SIGTERM)  # as systemd sends it; only the front end acts on it
        stream.call("append", text="Hello, this is in the cache.")
        front_end.kill()
        wait_until(lambda: has_ended(core))
        assert "pool is zero: True" in server.log()


def test_a_server_that_cannot_finish_its_shutdown_still_exits(tiny_model, tmp_path):
    """Without memory, starting a thread can wait for ever."""
    stuck = """
import threading
from ringserve.server import lifecycle
lifecycle._EXIT_SECONDS = 1
lifecycle._Server._drain = lambda self: threading.Event().wait()
"""
    with serve(model=tiny_model, env=patched(tmp_path, stuck)) as server:
        _, core = server.processes()
        server.process.terminate()
        assert server.process.wait(60) == -signal.SIGALRM
        wait_until(lambda: has_ended(core))
