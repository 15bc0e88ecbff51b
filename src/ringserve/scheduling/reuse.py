"""Starting a sequence from blocks that another has computed: a sibling's, or a cached prefix."""

from ringserve.scheduling.prefixes import PrefixCache
from ringserve.scheduling.sequence import Sequence
from ringserve.scheduling.table import BlockTable
from ringserve.step import UNBOUNDED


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
        and sibling.long_rope == sequence.long_rope
    ]


def waits_for_sibling(sequence: Sequence, running: dict[Sequence, None]) -> bool:
    """Whether a running sibling has yet to compute prompt blocks that this one could share."""
    if not isinstance(sequence.memory, BlockTable):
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


def _digests(sequence: Sequence, cache: PrefixCache, count: int) -> list[bytes]:
    assert sequence.scope is not None
    digests, size = sequence.digests, sequence.memory.layout.block_size
    for index in range(len(digests), count):
        before = digests[-1] if digests else cache.root(sequence.scope, sequence.long_rope)
        digests.append(cache.extend(before, sequence.tokens(index * size, (index + 1) * size)))
    return digests
