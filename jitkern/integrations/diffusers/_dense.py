"""`ops.attention` as two of diffusers' attention back ends, and a patch that chooses one."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from diffusers.models import attention_dispatch as dispatch
from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.attention_dispatch import _AttentionBackendRegistry as Registry
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jitkern.integrations.diffusers._patch import Patch, set_class
from jitkern.ops._attention.attention import attend
from jitkern.ops._block_sparse.keys import parse_precision
from jitkern.ops._shared.checks import needs_gradient


def _on_bshd(
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    has_lse: bool,
) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    results = attend(q, k, v, mask, dropout, is_causal, scale, enable_gqa, precision, has_lse, True)
    return (results[0], results[1].transpose(1, 2)) if has_lse else results[0]


def _register(name: str, precision: str) -> Any:
    """diffusers takes only the members of its enum as names, so this adds one."""
    member = str.__new__(AttentionBackendName, name)
    member._name_, member._value_ = name.upper(), name
    type.__setattr__(AttentionBackendName, member.name, member)
    AttentionBackendName._member_names_.append(member.name)
    AttentionBackendName._member_map_[member.name] = member
    AttentionBackendName._value2member_map_[name] = member

    def on_a_rank(ctx: Any, *args: Any, **unused: Any) -> Any:
        return _on_bshd(precision, *args)

    def backend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        if attn_mask is not None and attn_mask.shape == key.shape[:2]:  # as diffusers reads it
            attn_mask = attn_mask[:, None, None]
        args = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse
        if _parallel_config is None:
            return _on_bshd(precision, *args)
        if needs_gradient(*args):
            return dispatch._native_attention(*args, _parallel_config)
        if attn_mask is not None and _parallel_config.context_parallel_config.ring_degree > 1:
            raise ValueError("ring attention takes no mask, since diffusers does not pass it round")
        return dispatch._templated_context_parallel_attention(
            *args, forward_op=on_a_rank, backward_op=None, _parallel_config=_parallel_config
        )

    Registry.register(member, supports_context_parallel=True)(backend)
    return member


BACKENDS = {"16bit": _register("jitkern", "16bit"), "8bit": _register("jitkern_8bit", "8bit")}


def chosen_backend(backend: str | None) -> Any:
    """What a processor or diffusers' own setting names, and ours where that is the default."""
    is_default = backend is None and Registry.get_active_backend()[0] == AttentionBackendName.NATIVE
    return BACKENDS["16bit"] if is_default else backend


def enable_attention(model: nn.Module, *, precision: str = "16bit") -> Patch:
    """Run all of a model's attention through `ops.attention`, even where it has no back ends."""
    precision = parse_precision(precision)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    attentions: list[Any] = [module for module in modules if hasattr(module, "processor")]
    if not attentions:
        raise TypeError(f"expected a model with attention processors, not {type(model).__name__}")
    patch, backend = Patch(model, "dense attention"), BACKENDS[precision]
    for attention in attentions:
        if hasattr(attention.processor, "_attention_backend"):
            previous = attention.processor._attention_backend
            patch._on_removal(attention, _restore_backend, attention, backend, previous)
            attention.processor._attention_backend = backend
        else:
            patch._on_removal(attention, set_class, attention, type(attention))
            set_class(attention, _redirected(attention.__class__, precision))
    return patch


def _restore_backend(attention: Any, ours: object, previous: object) -> None:
    if getattr(attention.processor, "_attention_backend", None) is ours:  # or another was chosen
        attention.processor._attention_backend = previous


def _like_torch(
    precision: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """With its output laid out as the query is, which spares the processor a copy."""
    is_bshd = query.dim() == 4 and query.stride(1) < query.stride(2)
    options = dropout_p, is_causal, scale, enable_gqa, precision, False, is_bshd
    (out,) = attend(query, key, value, attn_mask, *options)
    return out.transpose(1, 2) if is_bshd else out


class _Redirect(TorchFunctionMode):
    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch._C._nn.scaled_dot_product_attention:
            function = partial(_like_torch, self.precision)
        return function(*args, **(kwargs or {}))


@cache
def _redirected(stock: Any, precision: str) -> Any:
    """The class of a module whose processor calls PyTorch's attention itself."""

    class Redirected(stock):  # type: ignore[misc]
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            with _Redirect(precision):
                return super().forward(*args, **kwargs)

        def __reduce_ex__(self, protocol: object) -> Any:
            return _new_redirected, (stock, precision), self.__getstate__()

    Redirected.__name__ = stock.__name__  # by which diffusers picks modules to offload or compile
    return Redirected


def _new_redirected(stock: Any, precision: str) -> Any:
    return object.__new__(_redirected(stock, precision))
