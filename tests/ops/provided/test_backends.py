"""`JITKERN_BACKENDS`: the plug-ins' choices, and the calls that they make of our ops."""

import pkgutil
import tomllib
from abc import ABC
from importlib import import_module
from types import SimpleNamespace as Fields
from unittest import mock

import pytest
import torch

from jitkern import ops
from jitkern.integrations import _comfy_kitchen
from tests.support import block_sparse as blocks
from tests.support import routed
from tests.support.devices import ON_GPU, half
from tests.support.hosts import Settings, installed
from tests.support.neighborhood import assert_accurate, reference, softmax_attention
from tests.support.processes import REPO

on_each = pytest.mark.parametrize("device", ["interpreter", ON_GPU[0]], indirect=True)
ENTRY_POINTS = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["entry-points"]
OMNI, SGLANG = "vllm_omni.diffusion.attention.backends", "sglang.multimodal_gen.runtime"
GRID = 2, 5, 9


def load(group):
    pkgutil.resolve_name(ENTRY_POINTS[group]["jitkern"])()


def draw(device, tokens):
    return torch.randn(4, 1, tokens, 1, 64, dtype=half(device), device=device)


@pytest.mark.parametrize("group", ["vllm_omni.general_plugins", "sglang.multimodal_gen.plugins"])
def test_a_plugin_that_is_not_chosen_does_not_touch_its_host(group, monkeypatch):
    monkeypatch.setenv("JITKERN_BACKENDS", "neighborhood")
    load(group)
    monkeypatch.setenv("JITKERN_BACKENDS", "all")
    with installed({group.partition(".")[0]: {}}), pytest.raises(ImportError):
        load(group)
    monkeypatch.setenv("JITKERN_BACKENDS", "sprase")
    with pytest.raises(ValueError, match="names 'sprase'; choose from dense, "):
        load(group)


@pytest.fixture
def omni(monkeypatch):
    """The implementations that the plug-in registers, and the step of the forward context."""

    class Sparse(Settings, ABC):
        def _fallback_reason(self, *args):
            return None

        def _fallback(self, *args):
            return args[-1]

    paths, context = {}, Fields(denoise_step_idx=3, total_denoise_steps=10)
    names = {name: name for name in ("TORCH_SDPA", "FASTVIDEO_VSA", "RAINFUSION_ATTN")}
    modules = {
        f"{OMNI}.registry": {
            "DiffusionAttentionBackendEnum": names,
            "register_diffusion_backend": paths.__setitem__,
        },
        f"{OMNI}.sdpa": {
            "SDPAImpl": Settings,
            "SDPABackend": object,
            "_maybe_reshape_attn_mask": lambda q, k, mask: mask[:, None, None],
        },
        f"{OMNI}.fastvideo_vsa": {"FastVideoVSAImpl": Sparse, "FastVideoVSABackend": object},
        f"{OMNI}.rainfusion_attn": {
            "RainFusionConfig": Fields(from_backend_kwargs=lambda x: Fields(enabled=True, **x)),
            "_try_extract_layer_index": int,
        },
        "vllm_omni.diffusion.forward_context": {
            "get_forward_context": lambda: context,
            "is_forward_context_available": lambda: True,
        },
    }
    monkeypatch.setenv("JITKERN_BACKENDS", "all")
    with installed(modules):
        load("vllm_omni.general_plugins")
        yield {name: pkgutil.resolve_name(x).get_impl_cls() for name, x in paths.items()}, context


@on_each
def test_sparse_attention_in_vllm_omni(omni, device):
    kind, (q, k, v, gate) = omni[0]["FASTVIDEO_VSA"], draw(device, 100)
    assert issubclass(type("MiniMax", kind.__bases__, {}), kind)
    extra = {"vsa_dit_seq_shape": GRID, "gate_compress": gate}
    metadata = Fields(extra=extra, packed_padding=Fields(q_length=90, kv_length=90))
    out = kind(topk=1, block_size=(4, 8, 8)).forward_cuda(q, k, v, metadata)
    *qkv, gate = (x[:, :90] for x in (q, k, v, gate))
    expected = blocks.joint_attention(*qkv, GRID, [], [], 1, (4, 8, 8), gate)
    blocks.assert_accurate(out[:, :90], expected)
    assert out.shape == q.shape and not out[:, 90:].any()
    assert "every block" in kind(topk=2, block_size=(4, 8, 8)).forward_cuda(q, k, v, metadata)


@on_each
def test_routed_attention_in_vllm_omni_keeps_its_schedule(omni, device, monkeypatch):
    (kinds, context), (q, k, v, _) = omni, draw(device, 400)
    monkeypatch.setattr("jitkern.integrations._vllm_omni.routed.LEAST_TOKENS", 1)
    mask = torch.arange(400, device=device)[None] < 390
    layout = Fields(video_spans=(), prefix_len=30, latent_grid=(4, 9, 10), used_len=None)
    options = {"sparsity": 0.5, "start_step": 3, "end_step": 2, "precision": "bf16"}

    def attend(layer, step):
        context.denoise_step_idx, given = step, options | {"skip_layers": {1}}
        shape = {"causal": False, "softmax_scale": 0.1}
        made = kinds["RAINFUSION_ATTN"](prefix=layer, backend_kwargs=given, **shape)
        return made.forward_cuda(q, k, v, Fields(attn_mask=mask, video_layout=layout))[:, :390]

    real = [x[:, :390] for x in (q, k, v)]
    blocks.assert_accurate(attend("0", 3), routed.reference(*real, 0.0, [(0, 30)], 0.1)[0])
    for layer, step in (("1", 3), ("0", 2), ("0", 8), ("0", None)):
        blocks.assert_accurate(attend(layer, step), softmax_attention(*real, 0.1)[0])


@pytest.fixture
def sglang(monkeypatch):
    """The implementation that a name resolves to, and the options of `sol_attn`."""
    hooks, backends = mock.Mock(), f"{SGLANG}.layers.attention.backends"
    config = {"dense_backend": "fa", "thresh_type": "diag", "tau": 0.5}
    modules = {
        f"{SGLANG}.platforms.plugins": {"HookRegistry": hooks, "HookType": hooks},
        f"{backends}.sdpa": {"SDPAImpl": Settings, "SDPABackend": object},
        f"{backends}.video_sparse_attn": {
            "VideoSparseAttentionImpl": Settings,
            "VideoSparseAttentionBackend": object,
            "VSA_TILE_SIZE": (4, 4, 4),
        },
        f"{backends}.sol_attn": {
            "SolAttnImpl": Settings,
            "SolAttnBackend": object,
            "_get_sol_attn_runtime_config": lambda: config,
        },
    }
    monkeypatch.setenv("JITKERN_BACKENDS", "all")
    with installed(modules):
        load("sglang.multimodal_gen.plugins")
        hook = hooks.register.call_args.args[1]

        def resolve(name):
            return hook(lambda *args: "theirs", object, name and Fields(name=name), 64, None)

        assert resolve(None) == resolve("FA") == "theirs"
        yield lambda name: pkgutil.resolve_name(resolve(name)).get_impl_cls(), config


@on_each
def test_dense_and_sparse_attention_in_sglang(sglang, device):
    kind, (q, k, v, gate) = sglang[0], draw(device, 92)
    out = kind("TORCH_SDPA")(causal=False, dropout=0.0, softmax_scale=0.1).forward(q, k, v, None)
    blocks.assert_accurate(out, softmax_attention(q, k, v, 0.1)[0])
    sparse, metadata = kind("VIDEO_SPARSE_ATTN")(), Fields(dit_seq_shape=GRID, VSA_sparsity=0.5)
    *qkv, gate = sparse.preprocess_qkv(torch.cat([q, k, v, gate]), metadata).chunk(4)
    out = sparse.postprocess_output(sparse.forward(*qkv, gate, metadata), metadata)
    blocks.assert_accurate(out, blocks.joint_attention(*qkv, GRID, [], [], 3, gate=gate))


@on_each
def test_routed_attention_in_sglang_keeps_packed_sequences_apart(sglang, device):
    (kind, config), (q, k, v, _) = sglang, draw(device, 400)
    config |= {"sink_start": None, "sink_tokens": 5}
    made = kind("SOL_ATTN")(causal=False, softmax_scale=0.1, _should_use_dense=lambda: False)
    ends = torch.tensor([0, 10, 10, 400])
    out = made.forward_varlen(q[0], k[0], v[0], cu_seqlens=ends, max_seqlen=390)[None]
    expected = routed.reference(q[:, 10:], k[:, 10:], v[:, 10:], 0.5, [(385, 390)], 0.1)[0]
    blocks.assert_accurate(out[:, 10:], expected)
    config["thresh_type"] = "exact"
    with pytest.raises(NotImplementedError, match="jitkern routes by"):
        made.forward(q, k, v, None)


@on_each
def test_the_back_end_of_comfy_kitchen(device, monkeypatch):
    registry = mock.Mock(**{"selection_state.return_value": [("cuda", "eager")]})
    constraints = {
        **dict.fromkeys(("FunctionConstraints", "ParamConstraint"), Settings),
        **dict.fromkeys(("na3d_common_call_rule", "sol_attn_common_call_rule")),
        "ValidationResult": Fields(ok=lambda: "", fail=lambda name, reason: reason),
    }
    modules = {"comfy_kitchen.constraints": constraints, "comfy_kitchen.registry": {}}
    modules["comfy_kitchen.registry"]["registry"] = registry
    with installed(modules):
        monkeypatch.setenv("JITKERN_BACKENDS", "dense")
        _comfy_kitchen.watch()
        assert not registry.register.called
        monkeypatch.setenv("JITKERN_BACKENDS", "all")
        _comfy_kitchen.watch()
        backend = import_module("jitkern.integrations._comfy_kitchen.backend")
    registry.set_priority.assert_called_once_with(["jitkern", "cuda", "eager"])
    refuse = registry.register.call_args.args[2]["sol_attn"].call_rules[-1]

    q, k, v, _ = draw(device, 90)
    grids = [x.unflatten(1, GRID) for x in (q, k, v * 0.5)]
    causal = [True, False, False]
    expected = reference(*grids, (2, 5, 4), is_causal=causal)[0]
    assert_accurate(backend.na3d(*grids, [3, 7, 4], causal), expected)
    call = {"q": q, "k": k, "v": v, "sink_blocks": [1, 3], "sink_q": [1, 3], "tail": True}
    assert not refuse(call) and "tail" in refuse(call | {"tail": False})
    assert "key_bias" in refuse(call | {"key_bias": q}) and refuse(call | {"sink_q": [0, 0]})
    with mock.patch.object(ops, "routed_attention") as op:
        backend.sol_attn(**call, tau=1.5)
    options = {"threshold": 1.5, "exact": [(64, 90)], "scale": None, "precision": "8bit"}
    assert op.call_args.kwargs == options
