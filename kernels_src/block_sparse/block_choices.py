"""Conversions of a choice of key blocks: from bool maps and lists, to lists, bits and pieces.

A program takes one query block's row, WIDTH entries at a time. A map is [batch, heads, query
blocks, key blocks], with strides, and all else is contiguous.

Pieces are the real rows of the chosen blocks. A tall piece is `height` rows, given by the first.
What is left of a block makes up to two short pieces, each given as 2 * its first row + its rows,
which are 1 to `height / 2`. Tall pieces fill their row from the front and short ones from the back,
and each kind has a count.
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
def read_map(flags, blocks, key_blocks):
    return tl.load(flags + blocks, blocks < key_blocks, 0) != 0


@triton.jit
def append(entries, count, values, chosen, DIRECTION: tl.constexpr = 1):
    """Adds the chosen values to a list of `count` entries, and returns its new count."""
    ones = chosen.to(tl.int32)
    tl.store(entries + DIRECTION * (count + tl.cumsum(ones, 0) - 1), values, chosen)
    return count + tl.sum(ones, 0)


@triton.jit
def append_pieces(pieces, capacity, tall, short, blocks, chosen, sizes, block_size, height):
    size = tl.minimum(tl.maximum(tl.load(sizes + blocks, chosen, 0), 0), block_size)
    start = tl.where(chosen, blocks, 0) * block_size
    for skipped in range(0, block_size, height):
        tall = append(pieces, tall, start + skipped, size >= skipped + height)
    for half in tl.static_range(2):
        done = size // height * height + half * (height // 2)
        first, rows = start + done, tl.minimum(size - done, height // 2)
        short = append(pieces + capacity - 1, short, 2 * first + rows, rows > 0, -1)
    return tall, short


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
        count = append(lists, count, blocks, read_map(flags, blocks, key_blocks))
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
        chosen = read_map(flags, 32 * words[:, None] + bit, key_blocks)
        packed = tl.sum(chosen.to(tl.int32) << bit, 1)
        tl.store(bits + row * row_words + words, packed, words < row_words)


@triton.jit
def map_to_pieces(
    pieces, piece_counts, sizes, capacity, block_size, height,
    block_map, heads, query_blocks, key_blocks, map_batch, map_head, map_query,
    WIDTH: tl.constexpr,
):  # fmt: skip
    row, flags = map_row(block_map, heads, query_blocks, map_batch, map_head, map_query)
    tall, short = 0, 0
    for first in range(0, key_blocks, WIDTH):
        blocks = first + tl.arange(0, WIDTH)
        chosen = read_map(flags, blocks, key_blocks)
        tall, short = append_pieces(
            pieces + row * capacity, capacity, tall, short, blocks, chosen, sizes, block_size,
            height,
        )  # fmt: skip
    tl.store(piece_counts + 2 * row, tall)
    tl.store(piece_counts + 2 * row + 1, short)


@triton.jit
def lists_to_bits(bits, lists, counts, list_length, key_blocks, WIDTH: tl.constexpr):
    """`bits` starts as zeros."""
    row = tl.program_id(0).to(tl.int64)
    bits += row * tl.cdiv(key_blocks, 32)
    count = tl.minimum(tl.load(counts + row), list_length)
    for first in range(0, count, WIDTH):
        places = first + tl.arange(0, WIDTH)
        blocks = tl.load(lists + row * list_length + places, places < count, -1)
        chosen = (blocks >= 0) & (blocks < key_blocks)
        tl.atomic_or(bits + (blocks >> 5), 1 << (blocks & 31), chosen, sem="relaxed")


@triton.jit
def lists_to_pieces(
    pieces, piece_counts, sizes, capacity, block_size, height,
    bits, lists, counts, list_length, key_blocks,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """By way of `bits`, which starts as zeros, so that a block that is listed twice counts once."""
    lists_to_bits(bits, lists, counts, list_length, key_blocks, WIDTH)
    tl.debug_barrier()
    row = tl.program_id(0).to(tl.int64)
    bits += row * tl.cdiv(key_blocks, 32)
    tall, short = 0, 0
    for first in range(0, key_blocks, WIDTH):
        blocks = first + tl.arange(0, WIDTH)
        words = tl.load(bits + (blocks >> 5), blocks < key_blocks, 0, volatile=True)
        chosen = words >> (blocks & 31) & 1 != 0
        tall, short = append_pieces(
            pieces + row * capacity, capacity, tall, short, blocks, chosen, sizes, block_size,
            height,
        )  # fmt: skip
    tl.store(piece_counts + 2 * row, tall)
    tl.store(piece_counts + 2 * row + 1, short)
