import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitkern
from jitkern import ops
from tests.kernels import declared
from tests.support.manual import write_examples
from tests.support.processes import python

pytestmark = pytest.mark.gpu


@pytest.fixture
def manual(tmp_path, shared_cache):
    return runpy.run_path(str(write_examples(tmp_path) / "my_kernels.py"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_manuals_examples_run(manual, dtype):
    x, y = torch.randn(2, 3, 1001, dtype=dtype, device="cuda")
    assert torch.equal(manual["scale"](x, 2.5), x * 2.5)
    assert torch.equal(manual["add"](x, y), x + y)


@pytest.mark.parametrize("language", declared.ECHO)
def test_every_scalar_type_arrives(shared_cache, language):
    out, x = torch.zeros(6, dtype=torch.float64, device="cuda"), torch.ones(1, device="cuda")
    for values in ([True, -7, -(2**40), 0.5, 2**63], [False, 2**31 - 1, 4, -3, 1]) * 2:
        declared.ECHO[language].variant().launch(1, out, x, *values)
        assert out.tolist() == [1, *values]


def test_views_whose_memory_is_not_their_value_are_refused(manual):
    z = torch.randn(100, dtype=torch.complex64, device="cuda")
    scale, out = manual["SCALE"].variant("float32"), torch.empty(100, device="cuda")
    for _ in range(3):  # the third launch takes the fast path
        for view, message in ((z.conj().imag, "negation"), (z.conj(), "not complex64")):
            with pytest.raises(ValueError, match=message):
                scale.launch(1, view, out, 100, 2.0)
        scale.launch(1, z.conj().imag.resolve_neg().contiguous(), out, 100, 2.0)
        assert torch.equal(out, -2 * z.imag)


def test_cupy_arrays_on_cupys_stream(manual):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray([1.0, 2.0, 3.0], dtype="float32")
        out = cupy.empty_like(x)
        stream.begin_capture()
        manual["ADD"].variant(x.dtype, 128).launch(1, x, x, out, 3)
        manual["SCALE"].variant(x.dtype).launch(1, out, out, 3, 10)
        stream.end_capture().launch(stream)
        assert out.get().tolist() == [20, 40, 60]


@pytest.mark.gpu(arch=90)
def test_clusters_with_large_shared_memory(shared_cache):
    out = torch.zeros(3072, dtype=torch.int32, device="cuda")
    for _ in range(3):  # the third launch takes the fast path
        declared.SWAP_IN_CLUSTER.variant().launch(4, out.zero_())
        assert out[:4].tolist() == [1, 0, 3, 2]
        declared.COUNT_UP_IN_PAIRS.variant().launch(3, out)
        assert out.tolist() == list(range(3072))


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize("language", declared.BOX_COPY)
def test_tensor_maps(shared_cache, language):
    for source in torch.randn(4, 20, 128, dtype=torch.bfloat16, device="cuda")[..., 64:]:
        out = source.new_full((16, 64), torch.nan)
        declared.BOX_COPY[language].variant().launch(1, source, out, 8)
        if language == "cuda":
            chunks = torch.arange(8) ^ (torch.arange(16)[:, None] % 8)
            out = out.view(16, 8, 8)[torch.arange(16)[:, None], chunks].view(16, 64)
        assert torch.equal(out, torch.cat([source[8:], source.new_zeros(4, 64)]))


def test_the_first_call_may_come_during_capture(jitkern_cache):
    x = torch.zeros(2, 30, 2, 8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        order = ops.build_vsa_metadata((3, 4, 5))["tile_partition_indices"]
        packed = ops.fused_pack_qkv(x, x, x, order)[0]
        out = ops.fused_scatter_to_padded(packed, ops.build_inv_indices(order, 60), 2, 30)
    assert jitkern_cache.compiles == 2
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(out, x)


def test_a_side_stream_keeps_its_order(manual):
    x = torch.zeros(100, device="cuda")
    manual["scale"](x.fill_(0), 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert manual["scale"](x.fill_(1), 2).tolist() == [2] * 100


def test_any_call_may_come_from_a_new_thread(manual):
    x = torch.ones(100, device="cuda")
    variant = manual["SCALE"].variant(x.dtype)
    for _ in range(4):  # the later ones are unrolled
        with ThreadPoolExecutor(1) as pool:
            pool.submit(variant.launch, 1, x, x, 100, 3.0).result()
    assert x.tolist() == [81] * 100


@pytest.mark.gpu(count=2)
def test_a_device_that_is_not_the_current_one(manual):
    for index in (1, 0):
        with torch.cuda.device(index):
            assert ops.build_vsa_metadata((4, 4, 4))["non_pad_index"].device.index == index
            x = torch.ones(100, device=f"cuda:{1 - index}")
            assert manual["scale"](x, 2).tolist() == [2] * 100
            assert torch.cuda.current_device() == index


def test_device_info_agrees_with_torch():
    info, theirs = jitkern.device_info(), torch.cuda.get_device_properties()
    assert info[:3] == (theirs.name, 10 * theirs.major + theirs.minor, theirs.multi_processor_count)


def test_a_real_fault_is_an_accelerator_error():
    code = """
        import pytest, torch
        from tests.kernels.declared import ECHO, WRITE_FAR_AWAY
        out = torch.zeros(1, dtype=torch.int32, device="cuda")
        WRITE_FAR_AWAY.variant().launch(1, out)
        with pytest.raises(torch.AcceleratorError):
            torch.cuda.synchronize()
        with pytest.raises(torch.AcceleratorError):
            WRITE_FAR_AWAY.variant().launch(1, out)
        with pytest.raises(torch.AcceleratorError):
            ECHO["cuda"].variant().try_load(0)
        print("raised")
    """
    assert python(code).stdout == "raised\n"


def test_import_then_fork(shared_cache):
    code = """
        import os, torch, jitkern.ops
        if os.fork() == 0:
            x = torch.ones(1, 2, 1, 8, device="cuda")
            print(jitkern.ops.fused_pack_qkv(x, x, x, torch.tensor([1]).cuda())[0].sum().item())
        else:
            assert os.wait()[1] == 0
    """
    assert python(code).stdout == "8.0\n"


IN_A_GREEN_CONTEXT = """
import torch, jitkern
from torch.cuda.green_contexts import GreenContext
from jitkern.ops import neighborhood_attention_3d

where = jitkern.Kernel("where", source="where.cu", args={"out": "*i32"}, options={"threads": 1024})
torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 8, 16, 16, 2, 64, dtype=torch.bfloat16, device="cuda")
expected = neighborhood_attention_3d(q, k, v, (5, 5, 5))
torch.cuda.synchronize()

green = GreenContext.create(num_sms=16, device_id=0)
green.set_context()
for _ in range(3):  # the first time loads kernels, which may synchronise
    late, sms = torch.zeros_like(v), torch.full((4096,), -1, dtype=torch.int32, device="cuda")
    torch.cuda._sleep(200_000_000)
    late.copy_(v)
    assert torch.equal(neighborhood_attention_3d(q, k, late, (5, 5, 5)), expected)
    where.variant().launch(len(sms), sms)
    assert sms.min() >= 0 and len(set(sms.tolist())) <= 16
green.pop_context()
"""


@pytest.mark.gpu(arch=90)
def test_a_green_context_keeps_its_stream_and_its_multiprocessors(tmp_path, shared_cache):
    source = (
        '__global__ void where(int* out) { asm("mov.u32 %0, %%smid;" : "=r"(out[blockIdx.x])); }'
    )
    (tmp_path / "where.cu").write_text(source)
    python(IN_A_GREEN_CONTEXT, cwd=tmp_path)
