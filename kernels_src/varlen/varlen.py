"""Row gathers between padded [B, S, H, D] and packed [n, H, D] tensors.

The dense output is cut into units, 16 bytes each if WIDE and one element if not, and a program
fills BLOCK consecutive ones. So every lane is busy whatever H and D are, and stores are dense.
Sizes and strides come in units. A row whose index is out of range is filled with zeros.
"""

import triton
import triton.language as tl


@triton.jit
def locate(total_units, row_units, head_units, BLOCK: tl.constexpr):
    """This program's output units, and the row, head and place in the head of each."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    # One 64-bit division for the program; the lanes divide in 32 bits.
    first_row = first // row_units
    lanes = tl.arange(0, BLOCK)
    along = ((first - first_row * row_units).to(tl.int32) + lanes).to(tl.uint32)
    rows_on = along // row_units.to(tl.uint32)
    column = along - rows_on * row_units.to(tl.uint32)
    head = column // head_units.to(tl.uint32)
    place = column - head * head_units.to(tl.uint32)
    unit = first + lanes
    return unit, unit < total_units, first_row + rows_on, head.to(tl.int64), place.to(tl.int64)


@triton.jit
def addresses(base, units, WIDE: tl.constexpr):
    WIDTH: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth if WIDE else 1
    pointers = base + units[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    if WIDE:
        # The host picks WIDE only for tensors whose address and strides are multiples of 16.
        pointers = tl.multiple_of(pointers, [16, 16])
    return pointers


@triton.jit
def read(base, units, wanted, WIDE: tl.constexpr):
    return tl.load(addresses(base, units, WIDE), mask=wanted[:, None], other=0.0)


@triton.jit
def write(base, units, wanted, values, WIDE: tl.constexpr):
    tl.store(addresses(base, units, WIDE), values, mask=wanted[:, None])


@triton.jit
def fused_pack_qkv(
    q, k, v, q_out, k_out, v_out, indices,
    total_units, row_units, head_units, seqlen, source_rows,
    q_batch, q_token, q_head, k_batch, k_token, k_head, v_batch, v_token, v_head,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    unit, inside, row, head, place = locate(total_units, row_units, head_units, BLOCK)
    source = tl.load(indices + row, mask=inside, other=-1)
    found = (source >= 0) & (source < source_rows)
    batch = source.to(tl.uint32) // seqlen.to(tl.uint32)
    token = (source.to(tl.uint32) - batch * seqlen.to(tl.uint32)).to(tl.int64)
    batch = batch.to(tl.int64)
    # All three loads are in flight before the first store.
    q_values = read(q, batch * q_batch + token * q_token + head * q_head + place, found, WIDE)
    k_values = read(k, batch * k_batch + token * k_token + head * k_head + place, found, WIDE)
    v_values = read(v, batch * v_batch + token * v_token + head * v_head + place, found, WIDE)
    write(q_out, unit, inside, q_values, WIDE)
    write(k_out, unit, inside, k_values, WIDE)
    write(v_out, unit, inside, v_values, WIDE)


@triton.jit
def fused_scatter_to_padded(
    packed, out, inverse,
    total_units, row_units, head_units, source_rows, packed_token, packed_head,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    unit, inside, row, head, place = locate(total_units, row_units, head_units, BLOCK)
    source = tl.load(inverse + row, mask=inside, other=-1).to(tl.int64)
    found = (source >= 0) & (source < source_rows)
    values = read(packed, source * packed_token + head * packed_head + place, found, WIDE)
    write(out, unit, inside, values, WIDE)


@triton.jit
def sum_rows(
    source, out, order, starts,
    total_units, row_units, head_units, source_token, source_head,
    BLOCK: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """A gather's gradient: row r sums the source's rows order[starts[r] : starts[r + 1]]."""
    unit, inside, row, head, place = locate(total_units, row_units, head_units, BLOCK)
    start, end = tl.load(starts + row, inside, 0), tl.load(starts + row + 1, inside, 0)
    total = tl.zeros(addresses(out, unit, WIDE).shape, tl.float32)
    for step in range(tl.max(end - start, 0)):
        found = start + step < end
        token = tl.load(order + start + step, found, 0)
        total += read(source, token * source_token + head * source_head + place, found, WIDE)
    write(out, unit, inside, total, WIDE)
