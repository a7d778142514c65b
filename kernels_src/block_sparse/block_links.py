"""Which slices of 64 queries and of 64 keys meet, in the forms that the backward kernels read."""

import triton
import triton.language as tl
from block_choices import append


@triton.jit
def rows_in_slices(sizes, slices, count, block_size):
    """How many real rows each of these slices has, out of `count` slices in blocks of `sizes`."""
    size = tl.load(sizes + slices // (block_size // 64), slices < count, 0)
    return tl.minimum(tl.maximum(size, 0) - slices % (block_size // 64) * 64, 64)


@triton.jit
def link_slices(
    by_query, by_key, key_sizes, chosen, query_sizes, sizes,
    heads, query_slices, key_slices, block_size, chosen_batch, chosen_head,
    WORDS: tl.constexpr,
):  # fmt: skip
    """From the blocks' bits to those of the slices that have rows, by query and by key.

    A program takes 32 slices of one head's queries, and WORDS words of its keys.
    """
    query_words, key_words = tl.cdiv(query_slices, 32), tl.cdiv(key_slices, 32)
    strips, per_block = tl.cdiv(key_words, WORDS), block_size // 64
    strip, query_word = tl.program_id(0) % strips, tl.program_id(0) // strips % query_words
    sequence = (tl.program_id(0) // strips // query_words).to(tl.int64)
    bit, words = tl.arange(0, 32), strip * WORDS + tl.arange(0, WORDS)
    queries, keys = 32 * query_word + bit, 32 * words[:, None] + bit[None, :]
    rows = sequence * query_slices + queries
    has_queries = tl.load(query_sizes + rows, queries < query_slices, 0) > 0
    real_keys = tl.maximum(rows_in_slices(sizes, keys, key_slices, block_size), 0)
    if tl.program_id(0) < strips:
        tl.store(key_sizes + keys, real_keys, keys < key_slices)

    chosen += sequence // heads * chosen_batch + sequence % heads * chosen_head
    chosen += (queries // per_block).to(tl.int64)[:, None] * tl.cdiv(key_slices // per_block, 32)
    in_row = (words < key_words)[None, :]
    packed = tl.load(chosen + (words // per_block)[None, :], has_queries[:, None] & in_row, 0)
    bits = packed[:, :, None] >> (keys // per_block % 32)[None] & (real_keys > 0).to(tl.int32)[None]
    by_query += rows[:, None] * key_words + words[None, :]
    tl.store(
        by_query, tl.sum(bits << bit[None, None, :], 2), (queries < query_slices)[:, None] & in_row
    )
    by_key += (sequence * key_slices + keys) * query_words + query_word
    tl.store(by_key, tl.sum(bits << bit[:, None, None], 0), keys < key_slices)


@triton.jit
def list_links(
    entries, spans, taken, links, sizes, own_slices, other_slices, sizes_step,
    WORDS: tl.constexpr,
):  # fmt: skip
    """A program lists one own slice's links, each as the other slice's last real row.

    The lists share `entries`, of which `taken` counts those in use. A span is a start and a length.
    """
    row, words = tl.program_id(0).to(tl.int64), tl.cdiv(other_slices, 32)
    links += row * words
    sizes += row // own_slices * sizes_step
    start, count = tl.full([], 0, tl.int64), 0
    for is_writing in tl.static_range(2):
        if is_writing:
            start, count = tl.atomic_add(taken, count.to(tl.int64), sem="relaxed"), 0
        for first in range(0, other_slices, 32 * WORDS):
            slices = first + tl.arange(0, 32 * WORDS)
            linked = tl.load(links + slices // 32, slices < other_slices, 0) >> slices % 32 & 1
            if is_writing:
                last_rows = 64 * slices + tl.load(sizes + slices, linked != 0) - 1
                count = append(entries + start, count, last_rows, linked != 0)
            else:
                count += tl.sum(linked, 0)
    tl.store(spans + 2 * row, start)
    tl.store(spans + 2 * row + 1, count)
