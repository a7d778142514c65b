"""Keys in INT8 and values in E4M3 or INT8: how they are made and laid out, and a softmax step.

Each head has a centre taken out of both. Each channel of the keys is multiplied by a factor, by
which attention divides the queries', so that a few large channels do not set the step of them all.
Each run of 64 keys has a scale, which is stored for each key, and negated for padding. Each channel
of the values has one. Tensors of INT8 values are typed as unsigned, which tells them from keys.

Centres, factors and the values' scales come from a sample of rows, so that one pass can pool and
quantise. Any centre or factor gives the right result. A scale that proves too small is raised, and
the head's values are then written again. INT8 has no range to spare, so its first try only finds
the scales. `statistics` is [batch, heads, STATISTICS, DIM].

Rows lie in slots of 16, as Hopper's tensor cores read them, so that any run of slots is one plain
copy. A slot of values is [DIM, 16]. A slot of keys is [2, DIM / 16, 8, 16], with key 4t + 2h + e in
row 2t + e of half h, so that each lane scores the four keys whose weights it must hold next.
"""

import triton
import triton.language as tl

KEY_CENTRE, KEY_FACTOR, VALUE_CENTRE, VALUE_SCALE, SAMPLED_SCALE = map(tl.constexpr, range(5))
STATISTICS = tl.constexpr(5)
LARGEST_E4M3, TOP_WEIGHT_LOG = tl.constexpr(448.0), tl.constexpr(8)
LARGE_LOGIT = tl.constexpr(2.0**14)
# For values that the sample missed. A value 1,000 times below the sample's peak keeps every bit.
HEADROOM = tl.constexpr(16.0)
# Without the queries' sizes, a channel of K that looks idle may only be rare, so it grows no more.
MOST_BLIND_FACTOR = tl.constexpr(4.0)
BALANCE = tl.constexpr(0.7)  # of the mean error; more overshoots, since values move in whole steps


@triton.jit
def key_places(slots, DIM: tl.constexpr):
    """[64, DIM] offsets of four slots of keys. `slots` gives each key's slot as its first row."""
    keys, channels = tl.arange(0, 64) % 16, tl.arange(0, DIM)[None, :]
    rows = slots * DIM + keys // 2 % 2 * (8 * DIM) + (keys // 4 * 2 + keys % 2) * 16
    return rows[:, None] + (channels // 16 * 128 + channels % 16)


@triton.jit
def value_places(slots, DIM: tl.constexpr):
    return (slots * DIM + tl.arange(0, 64) % 16)[:, None] + tl.arange(0, DIM)[None, :] * 16


@triton.jit
def to_int8(rows, peak):
    """Adding 1.5 * 2^23 leaves the nearest integer in the low bits.

    The 128 that is added and taken away forces an integer instruction. Without one, ptxas compiles
    a one-byte store of the sum as a conversion of its value.
    """
    return ((rows * (127 / peak) + (12582912.0 + 128)).to(tl.int32, bitcast=True) ^ 128).to(tl.int8)


@triton.jit
def size_bits(x):
    """Integers would hide a NaN, so it travels in the scale: as bits, it is the largest of all."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def finite(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0.0).to(tl.float32)


@triton.jit
def relative_sizes(rows, shares):
    """Each channel's mean size, against that of a typical channel that is in use."""
    roots = tl.sqrt(tl.sum(tl.abs(rows) * shares, 0))
    roots *= tl.sum((roots > 0).to(tl.float32)) / (tl.sum(roots) + 1e-30)
    return tl.maximum(roots * roots, 2.0**-24)


@triton.jit
def store_key_statistics(statistics, keys, shares, query_sizes, has_queries):
    """From a sample [n, DIM], whose `shares` add up to 1, and the queries' `relative_sizes`."""
    DIM: tl.constexpr = keys.shape[1]
    centre = tl.sum(keys * shares, 0)
    sizes = relative_sizes(keys - centre[None, :], shares)
    # Both sides get the same size, but neither is shrunk to less than a typical channel's.
    factor = tl.minimum(tl.sqrt(query_sizes / sizes), tl.maximum(query_sizes, 1.0))
    factor = tl.maximum(factor, 1 / tl.maximum(sizes, 1.0))
    if not has_queries:
        factor = tl.minimum(tl.rsqrt(sizes), MOST_BLIND_FACTOR)
    tl.store(statistics + KEY_CENTRE * DIM, centre)
    tl.store(statistics + KEY_FACTOR * DIM, factor)


@triton.jit
def store_value_statistics(statistics, values, shares, are_integers):
    DIM: tl.constexpr = values.shape[1]
    centre = tl.sum(values * shares, 0)
    peak = tl.max(tl.where(shares > 0, tl.abs(values - centre[None, :]), 0.0), 0)
    # Zero lies within the range too, so that padding never raises the scale.
    scale = (HEADROOM * peak + 2 * tl.abs(centre) + 1e-20) / LARGEST_E4M3
    scale = tl.where(are_integers != 0, (peak + 1e-20) / 127, scale)
    # A small centre gains nothing, and values of either sign would no longer round alike.
    tl.store(statistics + VALUE_CENTRE * DIM, tl.where(8 * tl.abs(centre) < peak, 0.0, centre))
    tl.store(statistics + VALUE_SCALE * DIM, scale)
    tl.store(statistics + SAMPLED_SCALE * DIM, scale)


@triton.jit
def sample_tokens(sizes, tokens, has_tokens, blocks, block_size, SAMPLES: tl.constexpr):
    """Real tokens from all over the blocks, and the share of the rows that each stands for."""
    samples = tl.arange(0, SAMPLES)[:, None]
    block = samples.to(tl.int64) * blocks // SAMPLES
    size = tl.minimum(tl.maximum(tl.load(sizes + block, block < blocks, 0), 0), block_size)
    row = block * block_size + samples * 37 % tl.maximum(size, 1)
    token = tl.load(tokens + row, size > 0).to(tl.int64) if has_tokens else row
    return token, size / tl.maximum(tl.sum(size), 1)


@triton.jit
def sample_statistics(
    q, k, v, statistics, query_sizes, sizes, tokens, has_tokens, has_integer_values,
    heads, heads_per_key, query_blocks, blocks, block_size,
    q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token,
    SAMPLES: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """A program takes one head's values, or its keys. With `has_tokens`, row i is `tokens[i]`.

    `query_blocks` is 0 where nothing says which queries are padding, and then none is read.
    """
    sequence, channels = (tl.program_id(0) // 2).to(tl.int64), tl.arange(0, DIM)
    statistics += sequence * STATISTICS * DIM + channels
    batch, head, channels = sequence // heads, sequence % heads, channels[None, :]
    token, shares = sample_tokens(sizes, tokens, has_tokens, blocks, block_size, SAMPLES)
    if tl.program_id(0) % 2 == 0:
        query, parts = sample_tokens(query_sizes, tokens, has_tokens, query_blocks, block_size, 128)
        own = head * heads_per_key + tl.arange(0, 128)[:, None] % heads_per_key
        at_q = q + batch * q_batch + own * q_head + query * q_token
        of_q = relative_sizes(finite(tl.load(at_q + channels, parts > 0, 0.0)), parts)
        at_k = k + batch * k_batch + head * k_head + token * k_token
        keys = finite(tl.load(at_k + channels, shares > 0, 0.0))
        store_key_statistics(statistics, keys, shares, of_q, query_blocks > 0)
    else:
        at_v = v + batch * v_batch + head * v_head + token * v_token
        values = finite(tl.load(at_v + channels, shares > 0, 0.0))
        store_value_statistics(statistics, values, shares, has_integer_values)


@triton.jit
def store_keys(rows, real, k_bytes, key_scales, statistics):
    """Write one run. `statistics` points to the head's channels, as [1, DIM]."""
    DIM: tl.constexpr = rows.shape[1]
    keys = tl.arange(0, 64)
    # Loaded for every row, or Triton would move the rows to the layout of this small load.
    centre = tl.load(tl.broadcast_to(statistics + KEY_CENTRE * DIM, rows.shape))
    factor = tl.load(tl.broadcast_to(statistics + KEY_FACTOR * DIM, rows.shape))
    centred = tl.where(real[:, None], (rows - centre) * factor, 0.0)
    peak = tl.max(tl.max(size_bits(centred), 0), 0).to(tl.float32, bitcast=True) + 1e-30
    tl.store(k_bytes + key_places(keys // 16 * 16, DIM), to_int8(centred, peak))
    tl.store(key_scales + keys, tl.where(real, peak / 127, -peak / 127))


@triton.jit
def e4m3_error(x):
    return x - x.to(tl.float8e4nv).to(tl.float32)


@triton.jit
def to_balanced_e4m3(rows, real, padding):
    """Round so that each channel's errors nearly cancel, since attention adds them up.

    Only values close to a tie go the other way, so an outlier's error never lands on the rest:
    none moves by more than 1/64 of itself. Rows that are not `real` hold `padding`.
    """
    unreal = 64 - tl.sum(real.to(tl.int32))
    total = tl.sum(e4m3_error(rows), 0, keep_dims=True) - unreal * e4m3_error(padding)
    step = tl.where(total < 0, -1 / 64, 1 / 64)
    return (rows + step * tl.minimum(tl.abs(rows), BALANCE * tl.abs(total))).to(tl.float8e4nv)


@triton.jit
def store_int8_values(rows, real, v_bytes, statistics, is_second_try):
    DIM: tl.constexpr = rows.shape[1]
    scale = tl.load(statistics + tl.where(is_second_try, VALUE_SCALE, SAMPLED_SCALE) * DIM)
    centred = tl.where(real[:, None], rows - tl.load(statistics + VALUE_CENTRE * DIM), 0.0)
    if is_second_try:
        narrow = to_int8(centred, 127 * scale).to(tl.uint8, bitcast=True)
        tl.store(v_bytes + value_places(tl.arange(0, 64) // 16 * 16, DIM), narrow)
    else:
        needed = tl.max(size_bits(centred * (1 / 127)), 0, keep_dims=True)
        raised = (statistics + VALUE_SCALE * DIM).to(tl.pointer_type(tl.int32))
        tl.atomic_max(raised, needed, needed > size_bits(scale), sem="relaxed")


@triton.jit
def store_values(rows, real, v_bytes, statistics, is_second_try):
    """Write one run, whose padding is zero."""
    DIM: tl.constexpr = rows.shape[1]
    scale = tl.load(statistics + tl.where(is_second_try, VALUE_SCALE, SAMPLED_SCALE) * DIM)
    offset = -tl.load(statistics + VALUE_CENTRE * DIM) * (1 / scale)
    scaled = tl.fma(rows, 1 / scale, offset)
    narrow = to_balanced_e4m3(scaled, real, offset)
    peaks = tl.max(tl.abs(scaled), 0, keep_dims=True)
    tl.store(v_bytes + value_places(tl.arange(0, 64) // 16 * 16, DIM), narrow)
    # Positive floats order as their bits do.
    needed = (peaks * scale * (1 / LARGEST_E4M3)).to(tl.int32, bitcast=True)
    raised = (statistics + VALUE_SCALE * DIM).to(tl.pointer_type(tl.int32))
    if not is_second_try:
        tl.atomic_max(raised, needed, peaks > LARGEST_E4M3, sem="relaxed")


@triton.jit
def has_raised_scales(statistics, DIM: tl.constexpr):
    raised = tl.load(statistics + VALUE_SCALE * DIM) > tl.load(statistics + SAMPLED_SCALE * DIM)
    return tl.max(raised.to(tl.int32)) > 0


@triton.jit
def softmax_step_8bit(queries, scale, k, v, key_scales, slots, real, row_max, row_sum, acc):
    """One step of an online softmax, on four slots. `row_max` is a score, before its row's `scale`.

    Weights are taken relative to the step's largest, and their product starts from zero, for the
    reasons that block_sparse_8bit_sm90.cu gives.
    """
    dots = tl.dot(queries, tl.trans(tl.load(k + key_places(slots, queries.shape[1]))))
    scores = dots.to(tl.float32) * tl.load(key_scales + slots + tl.arange(0, 64) % 16)[None, :]
    if real is not None:
        scores = tl.where(real[None, :], scores, float("-inf"))
    tile_max = tl.max(scores, 1)
    new_max = tl.maximum(row_max, tile_max)
    rescale, weight_scale = (
        tl.exp2((row_max - new_max) * scale),
        tl.exp2((tile_max - new_max) * scale - TOP_WEIGHT_LOG),
    )
    # The subtraction fuses with the unrounded product, so a larger factor would ruin the weights.
    factor = tl.minimum(scale, LARGE_LOGIT / (tl.abs(tile_max) + 1e-30), tl.PropagateNan.ALL)
    weights = tl.exp2((scores - tile_max[:, None]) * factor[:, None] + TOP_WEIGHT_LOG)
    tile_o = tl.dot(weights.to(tl.float8e4nv), tl.load(v + value_places(slots, queries.shape[1])))
    row_sum = row_sum * rescale + tl.sum(weights, 1) * weight_scale
    return new_max, row_sum, acc * rescale[:, None] + tile_o * weight_scale[:, None]
