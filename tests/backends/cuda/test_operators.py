"""The cases that the CPU kernels pass."""

import pytest

from tests.backends.cases import OperatorCases
from tests.backends.cuda.subjects import subject_for


class TestOperators(OperatorCases):
    @pytest.fixture
    def subject(self):
        return subject_for("bfloat16")


@pytest.mark.slow
class TestMoreShapesOnAWideGpuWithoutFp8(OperatorCases):
    @pytest.fixture
    def subject(self):
        return subject_for("float16", seeds=2, capability=80, multiprocessors=8)
