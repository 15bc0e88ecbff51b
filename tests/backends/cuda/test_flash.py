"""Prefill through flash attention: torch's for the GPU, or without one torch's for the CPU."""

import numpy as np
import pytest

from ringserve.backends.cuda import flash, tiling
from ringserve.backends.cuda.kernels import records as r
from tests.backends.cases.attention import AttentionCases
from tests.backends.cases.scenes import Scene, Sequence
from tests.backends.cuda.subjects import open_device, subject_for
from tests.backends.rig import assert_within, pick

FLASH = {"flash_prefill": True}


@pytest.fixture
def calls(monkeypatch):
    """Every long chunk takes this path, and a long segment takes several calls."""
    monkeypatch.setattr(tiling, "FLASH_TOKENS", 33)
    monkeypatch.setattr(flash, "MAX_KEYS", 128)
    device, outputs = type(open_device()), []
    attend = device.flash_attention
    monkeypatch.setattr(
        device, "flash_attention", lambda *args: outputs.append(attend(*args)) or outputs[-1]
    )
    return outputs


@pytest.mark.parametrize("seed", range(4))
def test_the_bands_hold_each_visible_key_once(monkeypatch, seed):
    monkeypatch.setattr(flash, "MAX_KEYS", 16)
    rng = np.random.default_rng(seed)
    for _ in range(300):
        tokens, keys, newest = rng.integers((1, 0, -30), (40, 40, 50)).tolist()
        oldest = newest - pick(rng, 0, 3, 20, 1 << 29)
        reach, moves, window = int(rng.integers(50)), pick(rng, 0, 1), pick(rng, None, 5, 30)
        segment = np.zeros(int(r.SEGMENT_SIZE), np.int32)
        columns = r.SEGMENT_KEYS, r.SEGMENT_OLDEST, r.SEGMENT_NEWEST, r.SEGMENT_REACH
        segment[[*map(int, columns), int(r.SEGMENT_MOVES)]] = keys, oldest, newest, reach, moves
        j, k = np.ogrid[:tokens, :keys]
        expected = (oldest + j <= k) & (k <= newest + j) & (reach + j * moves - k < (window or 99))

        seen = np.zeros((tokens, keys), int)
        for band in flash.find_bands(segment, 0, 7, tokens, window):
            assert band.first_row == 7 + band.first_token and min(band.left, band.right) >= -1
            assert band.tokens <= band.keys <= 16 or band.left == band.right == -1
            i, k = np.ogrid[: band.tokens, : band.keys]
            ahead = k - (i + band.keys - band.tokens)
            inside = (band.left < 0) | (ahead >= -band.left)
            inside &= (band.right < 0) | (ahead <= band.right)
            assert inside.any(axis=1).all()
            seen[band.first_token + i, band.first_key + k] += inside
        assert np.array_equal(seen, expected)


def test_sinks_and_a_ring_beside_a_decoding_sequence(calls):
    fixed = {"head_size": 32, "kv_heads": 1, "sharing": 2, "soft_cap": None, "window": None}
    scene = Scene(np.random.default_rng(3), "fp8", sink_logits=True, **fixed)
    rigs = subject_for("bfloat16", choices=FLASH).beside_reference(scene.build, **scene.cache)
    sinks, other = Sequence(scene, 4), Sequence(scene, 4)
    ring = Sequence(scene, 160, 100, [sinks])
    steps = [(scene.step(sinks.chunk(4)), 4)]
    steps += [(scene.step(other.chunk(1), ring.chunk(80)), 81) for _ in range(2)]
    for step, tokens in steps:
        qkv = scene.qkv(tokens)
        assert_within(*(rig.run(step, qkv=qkv)["y"] for rig in rigs), 0.04)
    assert len(calls) >= 4
    assert not any(tensor.any() for call in calls for tensor in call), "they must be wiped"


@pytest.mark.slow
class TestAttentionCases(AttentionCases):
    @pytest.fixture
    def subject(self, calls, monkeypatch, request):
        def scene(*args, **fixed):
            return Scene(*args, **fixed | {"soft_cap": None})

        monkeypatch.setattr("tests.backends.cases.attention.Scene", scene)
        yield subject_for("bfloat16", choices=FLASH)
        assert calls or "512" in request.node.name
