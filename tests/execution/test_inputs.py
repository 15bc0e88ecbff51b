from array import array
from fractions import Fraction
from math import cos, sin, tau

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringserve.backends.protocol import CHUNK_COLUMNS, SEGMENT_COLUMNS
from ringserve.execution.inputs import prepare_inputs
from ringserve.execution.rope_table import RopeTable
from ringserve.models.rope import Rope
from ringserve.step import Chunk, Segment, Step

FREQUENCIES = tuple(1e4 ** -(np.arange(12) / 12))
TABLE = RopeTable(Rope(FREQUENCIES, 4096, long_frequencies=tuple(f / 3 for f in FREQUENCIES)))
BLOCK = 8
positions = st.integers(0, 10**15)
repeatable = settings(derandomize=True, deadline=None, database=None)


def row(position, long=False):
    return TABLE.rows(array("q", [position]), [slice(0, 1)] if long else [])[0]


def test_rows_are_the_cosines_and_sines_of_position_times_frequency():
    for position in (0, 1, 4099, 10**7):
        angles = [float(Fraction(f) * position % Fraction(tau)) for f in FREQUENCIES]
        expected = [*map(cos, angles), *map(sin, angles)]
        assert row(position) == pytest.approx(expected, abs=1e-7)
    assert row(300, long=True) == pytest.approx(row(100), abs=1e-7)


@repeatable
@given(st.integers(0, 1 << 61), st.integers(0, 8192))
def test_a_distance_turns_by_the_same_angle_wherever_it_lies(position, distance):
    def turn(at):
        cosines, sines = np.split(row(at).astype(np.float64), 2)
        return cosines + 1j * sines

    assert np.abs(turn(position + distance) / turn(position) - turn(distance)).max() < 3e-7


@st.composite
def chunks(draw):
    position, count = draw(positions), draw(st.integers(1, 20))
    segments = [
        Segment(
            blocks=array("i", draw(st.lists(st.integers(0, 999), min_size=1, max_size=5))),
            start=draw(positions),
            end=draw(positions),
            query_position=draw(st.just(position) | positions),
            query_moves=draw(st.booleans()),
            offset=draw(st.integers(-position, 100)),
            near=draw(positions),
            far=draw(positions),
        )
        for _ in range(draw(st.integers(1, 3)))
    ]
    tokens = list(range(count))
    return Chunk(tokens, position, [segments, segments], draw(st.booleans()), draw(st.booleans()))


def records(flat, columns):
    return [
        dict(zip(columns, values, strict=True)) for values in np.reshape(flat, (-1, len(columns)))
    ]


@repeatable
@given(st.lists(chunks(), min_size=1, max_size=4))
def test_a_batch_says_what_the_step_said_with_the_same_rope_bits_in_any_company(step_chunks):
    batch = prepare_inputs(Step(chunks=step_chunks), [TABLE, TABLE], BLOCK)
    for number, group in enumerate(batch.groups):
        segments = records(group.segments, SEGMENT_COLUMNS)
        for chunk, flat in zip(step_chunks, records(group.chunks, CHUNK_COLUMNS), strict=True):
            assert flat["position"] == chunk.position
            assert flat["num_tokens"] == len(chunk.token_ids)
            assert flat["probe"] == (chunk.probe and number == 0)
            home = chunk.segments[number][-1]
            for j, token in enumerate(chunk.token_ids):
                at, index = flat["first_row"] + j, chunk.position + j + home.offset
                block = home.blocks[index // BLOCK % len(home.blocks)]
                assert batch.token_ids[at] == token
                assert group.slots[at] == block * BLOCK + index % BLOCK
                assert np.array_equal(group.rope[at], row(chunk.position + j, chunk.long_rope))
            own = segments[flat["first_segment"] :][: flat["num_segments"]]
            for segment, lowered in zip(chunk.segments[number], own, strict=True):
                for name in SEGMENT_COLUMNS[:7]:
                    assert lowered[name] == getattr(segment, name)
                blocks = group.blocks[lowered["first_block"] :][: lowered["num_blocks"]]
                assert blocks == segment.blocks
                for j in range(len(chunk.token_ids) if segment.query_moves else 1):
                    expected = row(segment.query_position + j, chunk.long_rope)
                    assert np.array_equal(group.rope[lowered["rope_row"] + j], expected)
