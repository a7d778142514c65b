"""Sorts a mask's KV tiles, so that attention skips those with no key and masks only those it must.

For each row of the mask, `biases` gets what each key adds to its logit, in base 2, padded to whole
KV tiles with -inf. `tiles` lists the plain KV tiles, whose biases are all zero, from its front, and
the others that have any key from its back. `counts` gets the lengths of those two lists.
"""

import triton
import triton.language as tl

# Past the softmax's range. Models write the least finite value where they mean -inf.
NO_KEY = tl.constexpr(-1e37)


@triton.jit
def load_biases(mask, mask_key, keys, first, TILES: tl.constexpr, KEYS: tl.constexpr):
    key = (first + tl.arange(0, TILES)[:, None]) * KEYS + tl.arange(0, KEYS)[None, :]
    found = tl.load(mask + key.to(tl.int64) * mask_key, key < keys)
    if mask.dtype.element_ty == tl.uint8:
        found = tl.where(found != 0, 0.0, float("-inf"))
    return key, tl.where(key < keys, found.to(tl.float32), float("-inf"))


@triton.jit
def survey_mask(
    mask, biases, tiles, counts, heads, keys, reach, mask_batch, mask_head, mask_key,
    TILES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes one row. Keys more than `reach` below its largest bias count as masked."""
    row, kv_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(keys, KEYS)
    mask += row // heads * mask_batch + row % heads * mask_head
    biases += row * kv_tiles * KEYS
    tiles += row * kv_tiles
    floor = tl.full([], NO_KEY, tl.float32)
    if mask.dtype.element_ty != tl.uint8:
        for first in range(0, kv_tiles, TILES):
            _, bias = load_biases(mask, mask_key, keys, first, TILES, KEYS)
            floor = tl.maximum(floor, tl.minimum(tl.max(bias), -NO_KEY) - reach)

    plain, masked = 0, 0
    for first in range(0, kv_tiles, TILES):
        key, bias = load_biases(mask, mask_key, keys, first, TILES, KEYS)
        bias = tl.where(bias < floor, float("-inf"), bias * 1.4426950408889634)
        tl.store(biases + key, bias, key < kv_tiles * KEYS)
        is_plain = tl.min((bias == 0).to(tl.int32), 1)
        is_masked = tl.max((bias != float("-inf")).to(tl.int32), 1) - is_plain
        tile = first + tl.arange(0, TILES)
        tl.store(tiles + plain + tl.cumsum(is_plain, 0) - 1, tile, is_plain != 0)
        tl.store(tiles + kv_tiles - masked - tl.cumsum(is_masked, 0), tile, is_masked != 0)
        plain += tl.sum(is_plain)
        masked += tl.sum(is_masked)
    tl.store(counts + 2 * row, plain)
    tl.store(counts + 2 * row + 1, masked)
