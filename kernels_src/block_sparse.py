"""Portable block-sparse attention, with video sparse attention's coarse term in its epilogue.

A program takes QUERIES rows of one query block, and walks that block's list of key blocks KEYS rows
at a time with an online softmax. Padded rows are never read.

Tensors have strides for batch, head and token. With `has_tokens`, the query in row i is token
`tokens[i]`, or none if that is negative.
"""

import triton
import triton.language as tl


@triton.jit
def add_keys(scores, values, scale, most, total, mixed):
    """One step of an online softmax in base 2. `most` starts finite, so hidden keys give no NaN."""
    raised = tl.maximum(most, tl.max(scores, 1) * scale)
    shrink = tl.exp2(most - raised)
    weights = tl.exp2(scores * scale - raised[:, None])
    total = total * shrink + tl.sum(weights, 1)
    return raised, total, tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])


@triton.jit
def block_sparse_attention(
    q, gate, out, lse, coarse, tokens, sizes,
    has_lse, has_coarse, has_gate, has_tokens,
    heads, heads_per_key, query_rows, key_blocks, block_size, scale,
    q_batch, q_head, q_token, gate_batch, gate_head, gate_token, out_batch, out_head, out_token,
    k, v, k_batch, k_head, k_token, v_batch, v_head, v_token,
    lists, counts, lists_batch, lists_head, list_length,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    slices = query_rows // QUERIES
    sequence = (tl.program_id(0) // slices).to(tl.int64)
    first_row = tl.program_id(0) % slices * QUERIES
    batch, head = sequence // heads, sequence % heads
    channels = tl.arange(0, DIM)[None, :]
    rows = first_row + tl.arange(0, QUERIES)
    token = (tl.load(tokens + rows) if has_tokens else rows).to(tl.int64)[:, None]
    queries = tl.load(q + batch * q_batch + head * q_head + token * q_token + channels, token >= 0)
    # Hidden keys score -inf, which only a positive scale preserves.
    queries = (queries * tl.where(scale < 0, -1.0, 1.0)).to(queries.dtype)
    scale = tl.maximum(tl.abs(scale), 1e-37)

    keys = tl.arange(0, KEYS)
    k += batch * k_batch + head // heads_per_key * k_head + keys[:, None] * k_token + channels
    v += batch * v_batch + head // heads_per_key * v_head + keys[:, None] * v_token + channels
    list_row = batch * lists_batch + head * lists_head + first_row // block_size
    lists += list_row * list_length
    parts = 1 if QUERIES == 64 else block_size // KEYS
    steps = tl.minimum(tl.maximum(tl.load(counts + list_row), 0), list_length) * parts

    most = tl.full([QUERIES], -1e38, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DIM], tl.float32)
    for step in range(steps):
        block, skipped = tl.load(lists + step // parts), step % parts * KEYS
        exists = (block >= 0) & (block < key_blocks)
        size = tl.load(sizes + block, exists, 0)
        real = skipped + keys < size
        start = block.to(tl.int64) * block_size + skipped
        scores = tl.dot(queries, tl.trans(tl.load(k + start * k_token, real[:, None], 0.0)))
        if MODE == 0:
            scores = tl.where(real[None, :], scores, float("-inf"))
        elif MODE == 1:
            if size < skipped + KEYS:
                scores = tl.where(real[None, :], scores, float("-inf"))
        else:
            scores += tl.where(real, 0.0, float("-inf"))[None, :]
        values = tl.load(v + start * v_token, real[:, None], 0.0)
        most, total, mixed = add_keys(scores, values, scale, most, total, mixed)

    result = mixed / tl.where(total == 0, 1.0, total)[:, None]
    if has_lse:
        tl.store(lse + sequence * query_rows + rows, (most + tl.log2(total)) * 0.6931471805599453)
    if has_coarse:
        term = tl.load(coarse + (sequence * query_rows + first_row) // block_size * DIM + channels)
        if has_gate:
            gates = gate + batch * gate_batch + head * gate_head + token * gate_token + channels
            result += term * tl.load(gates, token >= 0).to(tl.float32)
        else:
            result += term
    tl.store(
        out + batch * out_batch + head * out_head + token * out_token + channels, result, token >= 0
    )
