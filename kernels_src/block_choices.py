"""Conversions between the three forms of a choice of key blocks: bool maps, lists and bits.

A program takes one query block's row, WIDTH entries at a time. Lists and bits are contiguous; a map
is [batch, heads, query blocks, key blocks], with strides.
"""

import triton
import triton.language as tl


@triton.jit
def map_row(block_map, heads, query_blocks, map_batch, map_head, map_query):
    row = tl.program_id(0).to(tl.int64)
    sequence = row // query_blocks
    block_map += sequence // heads * map_batch + sequence % heads * map_head
    return row, block_map + row % query_blocks * map_query


@triton.jit
def append(entries, count, blocks, chosen):
    """Adds the chosen blocks to a list of `count` entries, and returns its new count."""
    ones = chosen.to(tl.int32)
    tl.store(entries + count + tl.cumsum(ones, 0) - 1, blocks, chosen)
    return count + tl.sum(ones, 0)


@triton.jit
def map_to_lists(
    lists, counts, block_map, heads, query_blocks, key_blocks, map_batch, map_head, map_query,
    WIDTH: tl.constexpr,
):  # fmt: skip
    row, flags = map_row(block_map, heads, query_blocks, map_batch, map_head, map_query)
    lists += row * key_blocks
    count = 0
    for first in range(0, key_blocks, WIDTH):
        blocks = first + tl.arange(0, WIDTH)
        count = append(lists, count, blocks, tl.load(flags + blocks, blocks < key_blocks, 0) != 0)
    for first in range(count, key_blocks, WIDTH):
        unused = first + tl.arange(0, WIDTH)
        tl.store(lists + unused, -1, unused < key_blocks)
    tl.store(counts + row, count)


@triton.jit
def map_to_bits(
    bits, block_map, heads, query_blocks, key_blocks, map_batch, map_head, map_query,
    WIDTH: tl.constexpr,
):  # fmt: skip
    row, flags = map_row(block_map, heads, query_blocks, map_batch, map_head, map_query)
    row_words = tl.cdiv(key_blocks, 32)
    bit = tl.arange(0, 32)[None, :]
    for first in range(0, row_words, WIDTH // 32):
        words = first + tl.arange(0, WIDTH // 32)
        blocks = 32 * words[:, None] + bit
        chosen = tl.load(flags + blocks, blocks < key_blocks, 0) != 0
        packed = tl.sum(chosen.to(tl.int32) << bit, 1)
        tl.store(bits + row * row_words + words, packed, words < row_words)


@triton.jit
def lists_to_bits(bits, lists, counts, list_length, key_blocks, WIDTH: tl.constexpr):
    """`bits` starts as zeros."""
    row = tl.program_id(0).to(tl.int64)
    bits += row * tl.cdiv(key_blocks, 32)
    count = tl.minimum(tl.load(counts + row), list_length)
    for first in range(0, count, WIDTH):
        entries = first + tl.arange(0, WIDTH)
        blocks = tl.load(lists + row * list_length + entries, entries < count, -1)
        exists = (blocks >= 0) & (blocks < key_blocks)
        tl.atomic_or(bits + (blocks >> 5), 1 << (blocks & 31), exists, sem="relaxed")
