import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6


@triton.jit
def echo(out, x, flag, small, large, real, huge):
    tl.store(out, tl.load(x).to(tl.float64))
    tl.store(out + 1, flag.to(tl.int32).to(tl.float64))
    tl.store(out + 2, small.to(tl.float64))
    tl.store(out + 3, large.to(tl.float64))
    tl.store(out + 4, real.to(tl.float64))
    tl.store(out + 5, huge.to(tl.float64))


@triton.jit
def box_copy(source, out, row, ROWS: tl.constexpr):
    places = tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + places, source.load([row, 0]))


@triton.jit
def box_copy_on_device(x, out, row, ROWS: tl.constexpr):
    box_copy(tl.make_tensor_descriptor(x, [20, 64], [128, 1], [ROWS, 64]), out, row, ROWS)


@triton.jit
def count_up(out, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, places)


@gluon.jit
def gluon_box_copy(source, out, row, ROWS: gl.constexpr):
    box = gl.allocate_shared_memory(source.dtype, [ROWS, 64], source.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, ROWS * 64 * 2)
    tma_load(source, [row, 0], arrived, box)
    mbarrier.wait(arrived, phase=0)
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    columns = gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(out + rows[:, None] * 64 + columns[None, :], box.load(layout))
