"""From a batch's chunks and segments to the records that the kernels read."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from ringserve.backends.cuda.cache import PagedKvCache, check_range
from ringserve.backends.cuda.flash import Band, find_bands
from ringserve.backends.cuda.kernels import records as r
from ringserve.backends.cuda.shapes import SHORT_CHUNK
from ringserve.backends.cuda.staging import Sections, StagingBuffer, Words
from ringserve.backends.cuda.tiling import Tile, Tiling
from ringserve.backends.protocol import (
    CHUNK_COLUMNS,
    RUN_COLUMNS,
    SEGMENT_COLUMNS,
    GroupBatch,
    StateBatch,
)

Column = npt.NDArray[np.int64]
_FAR = 1 << 30  # beyond any segment's last key, and safe to add a token's index to in 32 bits
_MIN_RUNS_PER_SPLIT = 2  # with fewer, merging costs more than sharing the keys saves


def columns(flat: "array[int]", names: Sequence[str]) -> dict[str, Column]:
    return dict(zip(names, np.frombuffer(flat, np.int64).reshape(-1, len(names)).T, strict=True))


def write_runs(
    staging: StagingBuffer, section: slice, state: StateBatch, cache: PagedKvCache
) -> None:
    spec, runs = cache.layout.state, columns(state.runs, RUN_COLUMNS)
    assert spec is not None
    check_range(np.frombuffer(state.blocks, np.int32), cache.num_blocks, "a block")
    check_range(runs["first_block"], len(state.blocks) - cache.layout.state_blocks + 1, "a state")
    check_range(runs["lag"], spec.lag + 1, "a state's lag")
    tables = staging.add(state.blocks) + runs["first_block"]
    records = staging.table(section, r.RUN_SIZE)[: len(tables)]
    records[:, r.RUN_TOKENS] = runs["num_tokens"]
    records[:, r.RUN_ROW] = runs["first_row"]
    records[:, r.RUN_LOG_ROW] = runs["position"] % spec.log_rows
    records[:, r.RUN_LAG] = runs["lag"]
    records[:, r.RUN_ADVANCE] = runs["advance"]
    records[:, r.RUN_TABLE] = tables


class GroupPacker:
    """Writes one layer group's part of a step."""

    def __init__(self, staging: StagingBuffer, group: GroupBatch, cache: PagedKvCache) -> None:
        self._staging = staging
        self._chunks = columns(group.chunks, CHUNK_COLUMNS)
        self.has_probes = bool(self._chunks["probe"].any())
        self._slots = np.frombuffer(group.slots, np.int64)
        block_size, rotary = cache.layout.block_size, max(1, group.rope.shape[1])
        check_range(self._slots, cache.num_blocks * block_size, "a slot")
        check_range(np.frombuffer(group.blocks, np.int32), cache.num_blocks, "a block")
        self._rope_row = staging.add(np.ascontiguousarray(group.rope), rotary) // rotary
        segments = columns(group.segments, SEGMENT_COLUMNS)
        self._keys = np.maximum(segments["end"] - segments["start"], 0)
        self._segments = self._segment_records(segments, staging.add(group.blocks), block_size)
        self._first_segment = staging.add(self._segments)

    def write(self, sections: Sections, group: int, tiling: Tiling) -> list[Band]:
        """Return the calls of flash attention, for the chunks that get no tiles."""
        own, table = sections.groups[group], self._staging.table
        tokens, count = table(own.tokens, r.TOKEN_SIZE), len(self._slots)
        tokens[:count, r.TOKEN_SLOT] = self._slots
        tokens[:count, r.TOKEN_ROPE_ROW] = self._rope_row + np.arange(count)

        short = self._chunks["num_tokens"] <= SHORT_CHUNK
        bands: list[Band] = []
        if not short.all():
            flash = ~short & (self._chunks["num_tokens"] >= (tiling.flash_tokens or _FAR))
            for chunk in np.flatnonzero(flash).tolist():
                bands += self._bands(chunk, tiling.window)
            tiles, _ = self._tiles(~short & ~flash, tiling.prefill)
            table(own.prefill_tiles, r.TILE_SIZE)[: len(tiles)] = tiles
        tiles, keys = self._tiles(short, tiling.decode)
        # Each tile's share of the spare programs is its share of the keys, so that one long
        # sequence does not hold up many short ones.
        splits = 1 + keys * own.spare_splits // max(1, keys.sum())
        splits = np.minimum(splits, -(-keys // (_MIN_RUNS_PER_SPLIT * tiling.decode.keys)))
        splits = np.maximum(splits, 1)
        partials = splits * (splits > 1)
        tiles[:, r.TILE_SPLITS] = splits
        tiles[:, r.TILE_PARTIAL] = np.cumsum(partials) - partials

        tile, split = _expand(splits)
        programs = table(own.decode_tiles, r.TILE_SIZE)[: len(tile)]
        programs[:] = tiles[tile]
        programs[:, r.TILE_SPLIT] = split
        programs[:, r.TILE_PARTIAL] += split

        tile, place = _expand(tiles[:, r.TILE_TOKENS])
        merges = table(own.merges, r.MERGE_SIZE)[: len(tile)]
        merges[:, r.MERGE_SPLITS] = splits[tile]
        merges[:, r.MERGE_PARTIAL] = tiles[tile, r.TILE_PARTIAL]
        merges[:, r.MERGE_PLACE] = place
        merges[:, r.MERGE_ROW] = tiles[tile, r.TILE_ROW] + place
        return bands

    def write_probes(self, sections: Sections, tile: Tile) -> list[int]:
        """Return the number of keys of each probing chunk."""
        chunks = self._chunks
        owner, _ = _expand(chunks["num_segments"])
        keys = self._keys * chunks["probe"][owner]
        segment, run = _expand(-(-keys // tile.keys))
        last = chunks["num_tokens"][owner[segment]] - 1
        probes = np.empty((len(segment), int(r.PROBE_SIZE)), np.int32)
        probes[:, r.PROBE_ROW] = chunks["first_row"][owner[segment]] + last
        probes[:, r.PROBE_LAST] = last
        probes[:, r.PROBE_SEGMENT] = self._first_segment + segment * int(r.SEGMENT_SIZE)
        probes[:, r.PROBE_KEY] = run * tile.keys
        probes[:, r.PROBE_MASS] = (np.cumsum(keys) - keys)[segment]
        address = self._staging.add(probes)
        self._staging.words[sections.probes] = address, len(probes)
        return [int(count) for count in self._chunk_keys()[chunks["probe"] > 0]]

    def _bands(self, chunk: int, window: int | None) -> Iterator[Band]:
        row, tokens, first, count = (
            int(self._chunks[name][chunk])
            for name in ("first_row", "num_tokens", "first_segment", "num_segments")
        )
        for number in range(first, first + count):
            address = self._first_segment + number * int(r.SEGMENT_SIZE)
            yield from find_bands(self._segments[number], address, row, tokens, window)

    def _segment_records(self, segments: dict[str, Column], blocks: int, block_size: int) -> Words:
        start = segments["start"]
        distance = np.repeat(self._chunks["position"], self._chunks["num_segments"]) - start
        slots = segments["num_blocks"] * block_size
        if (self._keys > slots).any():
            raise ValueError("a segment has more keys than its blocks hold")
        records = np.empty((len(start), int(r.SEGMENT_SIZE)), np.int32)
        records[:, r.SEGMENT_KEYS] = self._keys
        records[:, r.SEGMENT_OLDEST] = _clamp(distance - segments["far"] + 1)
        records[:, r.SEGMENT_NEWEST] = _clamp(distance - segments["near"])
        records[:, r.SEGMENT_REACH] = _clamp(segments["query_position"] - start)
        records[:, r.SEGMENT_MOVES] = segments["query_moves"]
        records[:, r.SEGMENT_ROPE_ROW] = self._rope_row + segments["rope_row"]
        records[:, r.SEGMENT_TABLE] = blocks + segments["first_block"]
        records[:, r.SEGMENT_SLOTS] = slots
        records[:, r.SEGMENT_INDEX] = (start + segments["offset"]) % np.maximum(slots, 1)
        return records

    def _tiles(self, chosen: npt.NDArray[np.bool_], tile: Tile) -> tuple[Words, Column]:
        """Cut the chosen chunks into tiles; return these, and how many keys each may read."""
        chunks = self._chunks
        chunk, number = _expand(-(-chunks["num_tokens"] // tile.tokens) * chosen)
        first = number * tile.tokens
        tiles = np.zeros((len(chunk), int(r.TILE_SIZE)), np.int32)
        tiles[:, r.TILE_TOKENS] = np.minimum(chunks["num_tokens"][chunk] - first, tile.tokens)
        tiles[:, r.TILE_ROW] = chunks["first_row"][chunk] + first
        tiles[:, r.TILE_FIRST] = first
        segment = chunks["first_segment"][chunk] * int(r.SEGMENT_SIZE)
        tiles[:, r.TILE_SEGMENT] = self._first_segment + segment
        tiles[:, r.TILE_SEGMENTS] = chunks["num_segments"][chunk]
        return tiles, self._chunk_keys()[chunk]

    def _chunk_keys(self) -> Column:
        sums: Column = np.add.reduceat(self._keys, self._chunks["first_segment"])
        return sums


def _clamp(distances: Column) -> Column:
    return np.maximum(np.minimum(distances, _FAR), -_FAR)


def _expand(counts: np.ndarray) -> tuple[Column, Column]:
    """For counts [2, 0, 3]: the owners [0, 0, 2, 2, 2], and the places [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
