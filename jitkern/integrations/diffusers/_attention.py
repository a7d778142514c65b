"""What every model's sparse processor does once it has Q, K and V."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models import attention_dispatch as parallel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from jitkern import ops
from jitkern.integrations.diffusers._checkpoints import GATE
from jitkern.integrations.diffusers._custom_op import NO_CUDA_GRAPH, op_if_compiled
from jitkern.integrations.diffusers._dense import BACKENDS, chosen_backend
from jitkern.integrations.diffusers._schedule import Schedule, Setting, on_host, schedule_of
from jitkern.ops._block_sparse.joint import gated_coarse_term
from jitkern.ops._block_sparse.tiles import Layout
from jitkern.ops._block_sparse.video import topk_for
from jitkern.ops._routed.attention import routed_video_attention
from jitkern.ops._shared.checks import needs_gradient
from jitkern.ops._shared.registration import like_first

Exchange = Callable[[Tensor], Tensor]


class Tokens(NamedTuple):
    """Where the video lies in the sequence. As tensors, a compiled block takes it as data."""

    grid: Tensor  # empty, of the shape [0, T, H, W]
    segments: Tensor | None = None  # how many come before the video, and then each one's length
    text_lengths: Tensor | None = None  # of each sample's one segment after it; the rest is padding


class SparseProcessor:
    """A model's subclass projects Q, K and V as its stock processor does, and calls `attend`."""

    # `set_attention_backend` and `enable_parallelism` set these on the processors that have them.
    _attention_backend: Any = None
    _parallel_config: Any = None

    def __init__(self, schedule: Schedule, layer: int) -> None:
        self.schedule, self.layer = schedule, on_host(layer)

    def attend(
        self, attn: Any, inputs: Sequence[Tensor], qkv: Sequence[Tensor], tokens: Tokens
    ) -> Tensor:
        """`[B, tokens, channels]` from BSHD tensors. A gate gets `inputs`, end to end."""
        # Autocast may leave the normed two in fp32.
        tensors, gate = [one.to(qkv[2].dtype) for one in qkv], getattr(attn, GATE, None)
        if gate is not None:
            x = inputs[0] if len(inputs) == 1 else torch.cat(tuple(inputs), dim=1)
            tensors.append(_like_queries(gate(x), tensors[0]))
        gather, scatter = _exchanges(self._parallel_config, tensors[0])
        is_training = needs_gradient(*tensors)
        if is_training and self._parallel_config is not None:
            gather, scatter = _with_gradient(gather, scatter), _with_gradient(scatter, gather)
        q, k, v, *gates = map(gather, tensors)
        handle = self.schedule.fixed_handle if is_training else self.schedule.handle
        backend = getattr(self._attention_backend, "value", self._attention_backend)
        args = q, k, v, gates[0] if gates else None, handle, self.layer, *tokens, backend
        return scatter(_scheduled_attention(*args, is_training)).flatten(2)


def _like_queries(gate: Tensor, query: Tensor) -> Tensor:
    if gate.numel() != query.numel():
        raise ValueError(
            f"a gate gave {list(gate.shape)} for queries of {list(query.shape)}. It needs their "
            "width, which under tensor parallelism is that of this rank's heads"
        )
    return gate.reshape(query.shape).to(query.dtype)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Exchange, back: Exchange) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _with_gradient(there: Exchange, back: Exchange) -> Exchange:
    return lambda x: _Exchange.apply(x, there, back)  # type: ignore[no-untyped-call]


def _exchanges(config: Any, query: Tensor) -> tuple[Exchange, Exchange]:
    """Ulysses: from some tokens of all heads to all tokens of some heads, and back."""
    if config is None or (split := config.context_parallel_config) is None:
        return lambda x: x, lambda x: x
    if split.ring_degree > 1:
        raise ValueError("sparse attention needs ring_degree=1, since a ring splits the keys")
    group = split._ulysses_mesh.get_group()
    if split.ulysses_anything:
        sizes = parallel.ulysses_anything_metadata(query)
        return (
            lambda x: parallel.all_to_all_single_any_qkv_async(x, group, **sizes)(),
            lambda x: parallel.all_to_all_single_any_o_async(x, group, **sizes)(),
        )
    if query.shape[2] % split.ulysses_degree:
        what = f"{split.ulysses_degree} ranks cannot share {query.shape[2]} heads evenly"
        raise ValueError(f"{what}; set ulysses_anything=True")
    return (
        lambda x: parallel._all_to_all_dim_exchange(x, 2, 1, group),
        lambda x: parallel._all_to_all_dim_exchange(x, 1, 2, group),
    )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    handle: Tensor,
    layer: Tensor,
    grid: Tensor,
    segments: Tensor | None,
    text_lengths: Tensor | None,
    backend: str | None,
    is_training: bool,
) -> Tensor:
    tensors, schedule = (q, k, v, gate), schedule_of(handle)
    setting = schedule.setting(int(layer), is_training)
    _, frames, height, width = grid.shape
    layout = Layout((frames, height, width), schedule.tile)
    if schedule.counts_tokens and setting.sparsity:
        tiles = frames * height * width / math.prod(schedule.tile)
        setting = setting._replace(sparsity=None, topk=topk_for(setting.sparsity, tiles))
    if segments is not None:
        count, *lengths = segments.tolist()
        layout = layout._replace(before=tuple(lengths[:count]), after=tuple(lengths[count:]))
    if text_lengths is None:
        return _with_setting(tensors, layout, setting, backend)
    out = like_first(q)
    for i, length in enumerate(text_lengths.tolist()):
        end = math.prod(layout.grid) + length
        sample = [None if x is None else x[i : i + 1, :end] for x in tensors]
        with_text = layout._replace(after=(length,))
        out[i : i + 1, :end] = _with_setting(sample, with_text, setting, backend)
        out[i, end:] = 0
    return out


def _with_setting(
    tensors: Sequence[Any], layout: Layout, setting: Setting, backend: str | None
) -> Tensor:
    (q, k, v, gate), (grid, tile, before, after) = tensors, layout
    if setting.is_dense:
        is_16bit = setting.precision == "16bit"
        chosen = chosen_backend(backend) if is_16bit else BACKENDS[setting.precision]
        out = dispatch_attention_fn(q, k, v, backend=chosen)
    elif setting.threshold is not None:
        out = routed_video_attention(q, k, v, layout, setting.threshold, setting.precision)
    else:
        named: dict[str, Any] = {"grid": grid, "before": before, "after": after, "tile_size": tile}
        named |= {"sparsity": setting.sparsity, "topk": setting.topk}
        return ops.joint_video_sparse_attn(q, k, v, gate=gate, precision=setting.precision, **named)
    # A checkpoint with gates was trained with the coarse term, however dense the rest.
    return out.contiguous() if gate is None else gated_coarse_term(q, k, v, gate, layout).add_(out)


_OP = "jitkern_diffusers::scheduled_attention"
_scheduled_attention = op_if_compiled(_OP, like_first, tags=NO_CUDA_GRAPH)(_attend)
_excluding: Any = torch._C._SetExcludeDispatchKeyGuard


def _trained(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Q, K, V and the gate, if there is one."""
    return [x for x in inputs[:4] if x is not None]


@torch.library.custom_op(f"{_OP}_backward", mutates_args=(), tags=NO_CUDA_GRAPH)
def _gradients(d_out: Tensor, inputs: list[Tensor | None], backend: str | None) -> list[Tensor]:
    """Attends again, since a graph cannot save tensors that depend on the step's setting."""
    # Inside an op, the dispatcher has turned autograd off.
    keys = torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView
    with torch.enable_grad(), _excluding(keys[0], False), _excluding(keys[1], False):
        args: list[Any] = [None if x is None else x.detach().requires_grad_() for x in inputs[:4]]
        args += *inputs[4:], backend, True
        return [x.contiguous() for x in torch.autograd.grad(_attend(*args), _trained(args), d_out)]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    *tensors, ctx.backend, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    found = _gradients(d_out, list(ctx.saved_tensors), ctx.backend)
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_gradients.register_fake(lambda d_out, inputs, backend: list(map(like_first, _trained(inputs))))
torch.library.register_autograd(_OP, _backward, setup_context=_save)
