"""Starting a sequence from blocks that another has computed: a sibling's, or a cached prefix."""

from collections.abc import Iterator

from ringserve.scheduling.prefixes import Key, PrefixCache
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED

# A chat template may write the last few tokens of a prompt differently once it is history.
PROMPT_END = 8


def _reusable_blocks(sequence: Sequence, length: int) -> int:
    """Only full blocks are shared, so none is ever written while shared.

    The last token, and any that must be scored, have to be run for their logits.
    """
    return min(length - 1, sequence.scored_from) // sequence.memory.layout.block_size


def _leaders(sequence: Sequence) -> list[tuple[Sequence, BlockTable]]:
    return [
        (sibling, sibling.memory)
        for sibling in sequence.siblings
        if isinstance(sibling.memory, BlockTable)
        and sibling.memory.length
        and sibling.memory.state is None  # a recurrent state has gone past the shared blocks
        and sibling.long_rope == sequence.long_rope
    ]


def waits_for_sibling(sequence: Sequence, running: dict[Sequence, None]) -> bool:
    """Whether a running sibling has yet to compute prompt blocks that this one could share."""
    if not isinstance(sequence.memory, BlockTable) or sequence.memory.state is not None:
        return False
    shared = _reusable_blocks(sequence, sequence.prompt_length) * sequence.memory.layout.block_size
    progress = [sibling.num_computed for sibling in sequence.siblings if sibling in running]
    return bool(progress) and max(progress) < shared


def reuse_sibling(sequence: Sequence, table: BlockTable) -> None:
    count = _reusable_blocks(sequence, sequence.prompt_length)
    shared = count * table.layout.block_size
    for sibling, blocks in _leaders(sequence):
        if sibling.num_computed >= shared and table.adopt(count, blocks.block):
            return


def reuse_prefix(
    sequence: Sequence, table: BlockTable, cache: PrefixCache, most_tokens: int = UNBOUNDED
) -> None:
    """Adopt the longest prefix of which the cache has every block that is still attended to."""
    most = _reusable_blocks(sequence, min(sequence.num_tokens, most_tokens + 1))
    digests, size = _digests(sequence, cache, most), table.layout.block_size
    longest, last_missing = 0, [-1] * len(table.groups)
    for index in range(most):
        is_whole = True
        for group in range(len(table.groups)):
            if cache.find((digests[index], group)) is None:
                last_missing[group] = index
            is_whole &= last_missing[group] < table.first_needed(group, (index + 1) * size)
        if is_whole:
            longest = index + 1
        elif not table.slides:
            break
    if table.state is not None:
        longest = _reuse_state(sequence, table, cache, longest)
    if longest:
        table.adopt(longest, lambda group, index: cache.find((digests[index], group)))


def offer_prefix(sequence: Sequence, table: BlockTable, cache: PrefixCache) -> None:
    if sequence.scope is None:
        return
    full = sequence.num_computed // table.layout.block_size
    digests = _digests(sequence, cache, full)
    for index in range(sequence.blocks_offered, full):
        for group in range(len(table.groups)):
            if (block := table.block(group, index)) is not None:
                cache.offer((digests[index], group), block, sequence.scope)
    sequence.blocks_offered = full


def offer_state(sequence: Sequence, start: int) -> None:
    """Before a step from `start`, copy the recurrent state to the prefix cache if that is due."""
    table, pool = sequence.memory, sequence.memory.pool
    if not isinstance(table, BlockTable) or table.save_at[:1] != [start]:
        return
    del table.save_at[0]
    state, cache, scope = table.state, pool.prefixes, sequence.scope
    if state and cache and scope and pool.available >= state.size:
        blocks = pool.allocate(state.size)
        pool.copy_blocks(state.blocks, blocks)
        keys = _state_keys(sequence, cache, start // table.layout.block_size)
        for key, block in zip(keys, blocks, strict=True):
            cache.offer(key, block, scope)
        pool.release(blocks)


def _reuse_state(sequence: Sequence, table: BlockTable, cache: PrefixCache, shared: int) -> int:
    """Adopt the last state that was saved within `shared` blocks, and return their number then.

    A state is too large to save at every block. It is saved where a prompt leaves the cached ones,
    as after a common system prompt, and near its end, for the next turn.
    """
    assert table.state is not None and sequence.scope is not None
    size, found = table.layout.block_size, 0
    for count in range(shared, 0, -1):
        blocks = []
        for key in _state_keys(sequence, cache, count):
            if (block := cache.find(key)) is None:
                break
            cache.offer(key, block, sequence.scope)  # it holds this user's text too
            blocks.append(block)
        else:
            table.state.adopt(blocks, count * size)
            found = count
            break
    ends = {shared, (sequence.prompt_length - PROMPT_END) // size}
    table.save_at = sorted(end * size for end in ends if end > found)
    return found


def _state_keys(sequence: Sequence, cache: PrefixCache, count: int) -> Iterator[Key]:
    """For the state after `count` blocks. Its own blocks are numbered after the layer groups."""
    digest, layout = _digests(sequence, cache, count)[count - 1], sequence.memory.layout
    return ((digest, len(layout.groups) + index) for index in range(layout.state_blocks))


def _digests(sequence: Sequence, cache: PrefixCache, count: int) -> list[bytes]:
    assert sequence.scope is not None
    digests, size = sequence.digests, sequence.memory.layout.block_size
    for index in range(len(digests), count):
        before = digests[-1] if digests else cache.root(sequence.scope, sequence.long_rope)
        digests.append(cache.extend(before, sequence.tokens(index * size, (index + 1) * size)))
    return digests
