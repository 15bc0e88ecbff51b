"""Inputs that once met a fault, and the fuzzer's seeds. These run without atheris."""

import json
from contextlib import closing

import pytest

from tests.fuzz.seeds import SEEDS
from tests.fuzz.targets import Targets
from tests.support.checkpoints import TINY

FINDINGS = [
    ("model_config", json.dumps(TINY | {"model_type": "llama", "num_hidden_layers": 2**64})),
    ("yaml", "a: {b: !!bool x}"),
    ("yaml", "a: {b: !!timestamp x}"),
    ("yaml", "a: {b: !!int ''}"),
    ("flags", '["",' + "[" * 5000),
    ("lines", "\0" * 6 + "@\n"),
]


@pytest.fixture(scope="module")
def targets(tiny_model, tmp_path_factory):
    with closing(Targets(tiny_model, tmp_path_factory.mktemp("fuzz"))) as targets:
        yield targets


@pytest.mark.parametrize(("name", "text"), FINDINGS, ids=lambda value: value[:24])
def test_a_finding_meets_no_fault(targets, name, text):
    getattr(targets, name)(text.encode())


@pytest.mark.parametrize("name", SEEDS)
def test_the_seeds_meet_no_fault(targets, name):
    for seed in SEEDS[name]:
        getattr(targets, name)(seed)
