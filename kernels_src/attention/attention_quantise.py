"""Dense keys and values in the 8 bits of block_quantise.py, padded to whole KV tiles and to DIM.

A mask comes as attention_mask.py leaves it, with one row for all the heads that share keys. Its
masked keys count as padding.
"""

import triton
import triton.language as tl
from block_quantise import (
    STATISTICS,
    finite,
    has_raised_scales,
    relative_sizes,
    store_int8_values,
    store_key_statistics,
    store_keys,
    store_value_statistics,
    store_values,
)


@triton.jit
def sample_statistics(
    q, k, v, statistics, has_integer_values, heads, key_heads, queries, keys, head_size,
    q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token,
    tiles, counts, biases, has_mask, mask_batch, mask_head,
    SAMPLES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A program takes one head's values, or its keys and the queries that see them."""
    sequence, channels = (tl.program_id(0) // 2).to(tl.int64), tl.arange(0, DIM)
    batch, head, group = sequence // key_heads, sequence % key_heads, heads // key_heads
    samples = tl.arange(0, SAMPLES)[:, None].to(tl.int64)
    # Spread evenly, but not at one step, which might be a row of the image.
    spread = samples * KEYS + samples * 37 % KEYS
    key = spread * keys // (SAMPLES * KEYS)
    real = key < keys
    if has_mask:
        row, kv_tiles = batch * mask_batch + head * mask_head, tl.cdiv(keys, KEYS)
        plain = tl.load(counts + 2 * row)
        listed = plain + tl.load(counts + 2 * row + 1)
        step = samples * listed // SAMPLES
        place = tl.where(step < plain, step, kv_tiles - 1 - (step - plain))
        key = tl.load(tiles + row * kv_tiles + place, step < listed, 0) * KEYS + spread % KEYS
        real = tl.load(biases + row * kv_tiles * KEYS + key) != float("-inf")
    shares = real.to(tl.float32) / tl.maximum(tl.sum(real.to(tl.float32)), 1.0)
    statistics += sequence * STATISTICS * DIM + channels
    channels = channels[None, :]
    real &= channels < head_size
    if tl.program_id(0) % 2 == 0:
        # In self-attention, the queries of masked tokens are padding too.
        query = tl.where(queries == keys, key, spread * queries // (SAMPLES * KEYS))
        at_q = q + batch * q_batch + (head * group + samples % group) * q_head + query * q_token
        at_k = k + batch * k_batch + head * k_head + key * k_token
        of_q, of_k = tl.load(at_q + channels, real, 0.0), tl.load(at_k + channels, real, 0.0)
        query_sizes = relative_sizes(finite(of_q), shares)
        store_key_statistics(statistics, finite(of_k), shares, query_sizes, True)
    else:
        rows = tl.load(v + batch * v_batch + head * v_head + key * v_token + channels, real, 0.0)
        store_value_statistics(statistics, finite(rows), shares, has_integer_values)


@triton.jit
def quantise(
    k, v, k_bytes, v_bytes, key_scales, statistics, is_second_try, key_heads, keys, head_size,
    k_batch, k_head, k_token, v_batch, v_head, v_token, biases, has_mask, mask_batch, mask_head,
    KEYS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A program writes a run of 64 keys or values of one head. A second try has only values.

    Keys are bound by memory and values by arithmetic, so they take turns within one launch.
    """
    run, runs = tl.program_id(0) >> (1 - is_second_try), tl.cdiv(keys, KEYS) * (KEYS // 64)
    sequence, channels = (run // runs).to(tl.int64), tl.arange(0, DIM)[None, :]
    statistics += sequence * STATISTICS * DIM + channels
    if v_bytes.dtype.element_ty == tl.float8e4nv:  # noqa: SIM102 (settled when compiling)
        if is_second_try:  # noqa: SIM102 (so that a first try loads no scales)
            if not has_raised_scales(statistics, DIM):
                return
    batch, head, start = sequence // key_heads, sequence % key_heads, run.to(tl.int64) * 64
    key = (run % runs * 64 + tl.arange(0, 64)).to(tl.int64)
    real = key < keys
    if has_mask:
        row = batch * mask_batch + head * mask_head
        real = tl.load(biases + row * runs * 64 + key) != float("-inf")
    is_loaded = real[:, None] & (channels < head_size)
    if (tl.program_id(0) & 1) > is_second_try:
        at_k = k + batch * k_batch + head * k_head + key[:, None] * k_token + channels
        rows = tl.load(at_k, is_loaded, 0.0).to(tl.float32)
        store_keys(rows, real, k_bytes + start * DIM, key_scales + start, statistics)
    else:
        at_v = v + batch * v_batch + head * v_head + key[:, None] * v_token + channels
        rows = tl.load(at_v, is_loaded, 0.0).to(tl.float32)
        if v_bytes.dtype.element_ty == tl.uint8:
            store_int8_values(rows, real, v_bytes + start * DIM, statistics, is_second_try != 0)
        else:
            store_values(rows, real, v_bytes + start * DIM, statistics, is_second_try != 0)
