import shutil
import sys

import pytest
from safetensors.numpy import load_file, save_file

from tests.load.wire import POISON
from tests.support.server import launch
from tests.support.streams import assert_empty

# The real code, with limits that a test can reach in a second.
_STRICT = """
import sys
from ringserve.cli.main import main
from ringserve.server.http import limits
limits.HEAD_TIMEOUT = limits.BODY_TIMEOUT = limits.UNREAD_TIMEOUT = 2
limits.SPARE_CONNECTIONS = 16
limits.MAX_HELD_BYTES = 4 << 20
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="session")
def shared_strict_server(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("poisoned") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, folder / "model.safetensors")
    flags = "--port 0 --threads 1 --shutdown-timeout 0 --max-streams 4 --max-num-queued-reqs 12"
    with launch([sys.executable, "-c", _STRICT, "serve", folder, *flags.split()]) as server:
        yield server


@pytest.fixture
def strict(shared_strict_server):
    """A server of 32 connections and short patience, whose model reads POISON as NaN."""
    yield shared_strict_server
    assert_empty(shared_strict_server)
    assert "Traceback" not in shared_strict_server.log()
