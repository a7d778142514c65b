"""Regroups the rows that the Hopper backward kernel keeps, so that fewer warps hold only padding.

A warp keeps a *quarter* of a slice, and a warpgroup a *packed slice* of four quarters. Most of
those are just one slice. Thin slices, like those at a video's edges, are packed together, and then
read all that any of them is linked to. That is never more steps, and far fewer where neighbours
choose alike.
"""

import triton
import triton.language as tl

THIN = tl.constexpr(32)  # rows
STEP = tl.constexpr(512)  # slices

# The kinds of quarter, in the order of the packed slices. The long work tiles thus start first.
OF_HALF, ALONE, EMPTY, OF_WHOLE = map(tl.constexpr, range(4))


@triton.jit
def count_quarters(index, sizes, slices, per_block):
    """Each slice's quarters, by kind."""
    size = tl.load(sizes + index, index < slices, 0)
    # A block's slices load their keys once, which they could not if some of them moved.
    is_thin = tl.load(sizes + index // per_block * per_block, index < slices, 0) <= THIN
    filled = tl.where(is_thin & (size <= THIN), tl.cdiv(size, 16), 4)[:, None]
    kind = tl.arange(0, 4)[None, :]
    kind_filled = tl.where(filled == 4, OF_WHOLE, tl.where(filled == 2, OF_HALF, ALONE))
    counts = tl.where(kind == EMPTY, 4 - filled, tl.where(kind == kind_filled, filled, 0))
    return tl.where(index[:, None] < slices, counts, 0)


@triton.jit
def pack_slices(
    quarters, joint_links, links, sizes, sizes_step, slices, words, per_block, ROWS: tl.constexpr
):
    """A program lists the quarters of ROWS packed slices of one head, and joins their links."""
    groups = tl.cdiv(slices, ROWS)
    sequence, first = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * ROWS
    sizes += sequence * sizes_step
    quarters += sequence * slices * 4
    step, four = tl.arange(0, STEP), tl.arange(0, 4)[None, :]

    totals = tl.zeros([4], tl.int32)
    for start in range(0, slices, STEP):
        totals += tl.sum(count_quarters(start + step, sizes, slices, per_block), 0)
    taken = tl.cumsum(totals, 0) - totals
    for start in range(0, slices, STEP):
        counts = count_quarters(start + step, sizes, slices, per_block)
        ends = taken[None, :] + tl.cumsum(counts, 0)
        taken += tl.sum(counts, 0)
        empty = tl.sum(tl.where(four == EMPTY, counts, 0), 1, keep_dims=True)
        empty_end = tl.sum(tl.where(four == EMPTY, ends, 0), 1, keep_dims=True)
        filled_end = tl.sum(tl.where((four != EMPTY) & (counts > 0), ends, 0), 1, keep_dims=True)
        place = tl.where(four < 4 - empty, filled_end + empty, empty_end) - 4 + four
        index = (start + step)[:, None]
        is_here = (index < slices) & (place // 4 // ROWS == first // ROWS)
        tl.store(quarters + place, 4 * index + four, is_here)
    tl.debug_barrier()

    rows = first + tl.arange(0, ROWS)[:, None]
    for start in range(0, words, 16):
        word = start + tl.arange(0, 16)[None, :]
        exists, joint = (rows < slices) & (word < words), tl.zeros([ROWS, 16], tl.int32)
        for warp in tl.static_range(4):
            quarter = tl.load(quarters + 4 * rows + warp, rows < slices, 0)
            has_rows = quarter % 4 * 16 < tl.load(sizes + quarter // 4)
            own = links + (sequence * slices + quarter // 4) * words
            joint |= tl.load(own + word, exists & has_rows, 0)
        tl.store(joint_links + (sequence * slices + rows) * words + word, joint, exists)
