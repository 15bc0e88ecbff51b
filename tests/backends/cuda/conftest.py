"""These tests run in Triton's interpreter, or on a GPU under `make test-gpu`."""

import os
import sys
from importlib.util import find_spec

import pytest

from ringserve.errors import StartupError

ON_GPU = os.environ.get("RINGSERVE_TEST_GPU") == "1"

if not ON_GPU and find_spec("triton") is None:  # it has wheels only for Linux
    collect_ignore_glob = ["*.py"]
elif not ON_GPU:
    assert "triton" not in sys.modules, "Triton reads TRITON_INTERPRET when it is first imported"
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.backends.cuda import interpreting

    interpreting.install()


@pytest.fixture(scope="session", autouse=ON_GPU)
def gpu():
    from ringserve.backends.cuda.gpu import Gpu

    try:
        Gpu(0)
    except StartupError as error:
        pytest.exit(str(error), 1)
