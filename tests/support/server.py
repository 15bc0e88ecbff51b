"""A real server process on a free loopback port."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import SMOL

SERVE = (sys.executable, "-m", "ringserve", "serve")
START_TIMEOUT = 300


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""

    @property
    def ws_url(self):
        return self.url.replace("http", "ws", 1)

    @property
    def pid(self):
        return self.process.pid

    def processes(self):
        """The front end, the core, and then any ranks."""
        front_end = psutil.Process(self.pid)
        return [front_end, *front_end.children(recursive=True)]

    def resident_bytes(self):
        return sum(process.memory_info().rss for process in self.processes()[:2])

    def log(self):
        return self.log_path.read_text(errors="replace")

    def metrics(self):
        """Each sample's value by name, summed over its labels."""
        values = {}
        for family in text_string_to_metric_families(httpx.get(f"{self.url}/metrics").text):
            for sample in family.samples:
                values[sample.name] = values.get(sample.name, 0) + sample.value
        return values


def wait_until(condition, timeout=120):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def patched(folder, source):
    """Variables under which a server runs `source` first, to plant a fault in it."""
    guarded = f"import os\nif 'PYTHONMALLOC' in os.environ:\n{textwrap.indent(source, '    ')}"
    Path(folder, "sitecustomize.py").write_text(guarded)  # the guard: only after its restart
    return {"PYTHONPATH": str(folder)}


def environment(**variables):
    """The tests' environment, without a key that the developer may have exported."""
    return {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | variables


@contextmanager
def launch(command, env=None):
    """Run a whole launch line until the block ends."""
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "server.log")
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(**env or {}),
            )
        server = Server(process, log_path)

        def address():
            assert process.poll() is None, f"the server did not start:\n{server.log()}"
            return re.search(r"^Serving .* at (https?://\S+)\n", server.log(), re.MULTILINE)

        try:
            server.url = wait_until(address, START_TIMEOUT)[1]
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def serve(*flags, model=SMOL, env=None):
    """Run `ringserve serve`. Later flags win, so `flags` may override the port and the timeout."""
    return launch([*SERVE, model, "--port", 0, "--shutdown-timeout", 0, *flags], env)


@pytest.fixture(scope="session")
def server():
    with serve("--quantization", "int8", "--kv-cache-dtype", "int8") as running:
        yield running


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with self-signed pairs: node.*, client.* and stranger.*."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("node", "client", "stranger"):
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
            f"-keyout {name}.key -out {name}.crt -subj /CN={name} "
            "-addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
