"""The layers of Wan's VAE on our ops, with channels last throughout.

diffusers takes a video a few frames at a time. A `Video` keeps what its causal convolutions have
seen of earlier ones.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders import autoencoder_kl_wan as stock
from torch import Tensor, nn

from jitkern.integrations.diffusers._hooks import in_place_of, weights_of
from jitkern.ops._wan.conv import conv
from jitkern.ops._wan.conv_input import Steps, conv_input


class Sum:
    """A layer's result, which the kernel that reads it next adds up."""

    def __init__(self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None):
        self.x, self.bias, self.residual = x, bias, residual

    def take(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """It is read once, and a caller that still holds it must not keep its memory."""
        terms = self.x, self.bias, self.residual
        del self.x, self.bias, self.residual
        return terms

    def plus(self, residual: Tensor) -> "Sum":
        x, bias, _ = self.take()
        return Sum(x, bias, residual)


def _padded(x: Tensor, axis: int) -> Tensor:
    """With whole 16-byte vectors of channels, as kernels read them."""
    missing = -x.shape[axis] % 8
    return F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, missing)) if missing else x


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


class Video:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._is_first = dtype, True
        self._earlier: dict[nn.Module, Tensor] = {}

    def next_frames(self, coder: Any, frames: Tensor) -> Tensor:
        """What an encoder or a decoder makes of `[B, channels, frames, height, width]`."""
        x = Sum(_padded(frames.to(self._dtype).movedim(1, -1), 4))
        x = self._causal(coder.conv_in, x)
        is_decoder = hasattr(coder, "up_blocks")
        middle = [coder.mid_block]
        for layer in [*middle, *coder.up_blocks] if is_decoder else [*coder.down_blocks, *middle]:
            x = self._call(layer, x)
        out = self._added(self._causal(coder.conv_out, x, coder.norm_out))
        self._is_first = False
        return out[..., : coder.conv_out.out_channels].movedim(-1, 1).contiguous()

    def _call(self, layer: nn.Module, x: Sum) -> Sum:
        with in_place_of(layer) as has_hooks:
            x = LAYERS[type(layer)](self, layer, x)
            if has_hooks and x.bias is not None:  # which is offloaded before it has been added
                x.bias = x.bias.clone()
            return x

    def _weights(self, layer: nn.Module, *names: str) -> list[Tensor]:
        found = weights_of(layer, *names)
        return [x.to(self._dtype) for x in found] if torch.is_autocast_enabled("cuda") else found

    def _input(
        self, x: Sum, causal: Any = None, norm: nn.Module | None = None, **steps: Any
    ) -> tuple[Tensor, Tensor]:
        """The sum if `has_total`, and what `steps` make of it, behind `causal`'s earlier frames."""
        if norm is not None:
            steps = {"gamma": self._weights(norm, "gamma")[0].flatten(), "has_silu": True} | steps
        if causal is not None:
            history = causal.kernel_size[0] - causal.stride[0]
            steps |= {"history": history, "earlier": self._earlier.get(causal)}
        total, out, latest = conv_input(*Steps(*x.take(), **steps))
        if causal is not None:
            self._earlier[causal] = latest
        return total, out

    def _added(self, x: Sum) -> Tensor:
        return x.take()[0] if x.bias is None and x.residual is None else self._input(x)[1]

    def _convolve(self, layer: Any, x: Tensor) -> Sum:
        weight, bias = self._weights(layer, "weight", "bias")
        if weight.dim() == 4:
            weight, stride, padding = weight[:, :, None], (1, *layer.stride), layer.padding[0]
        else:
            stride, padding = layer.stride, layer._padding[0]
        weight = _padded(_padded(weight, 0), 1).movedim(1, -1)
        return Sum(conv(x, weight, stride, padding, _allows_tf32()), _padded(bias, 0))

    def _causal(self, layer: Any, x: Sum, norm: nn.Module | None = None) -> Sum:
        return self._convolve(layer, self._input(x, layer, norm)[1])

    def _linear(self, layer: nn.Module, x: Tensor) -> Tensor:
        """A convolution of one pixel."""
        weight, bias = self._weights(layer, "weight", "bias")
        return F.linear(x, weight.flatten(1), bias)

    def _residual_block(self, block: Any, x: Sum) -> Sum:
        total, normed = self._input(x, block.conv1, block.norm1, has_total=True)
        if block.in_dim != block.out_dim:
            total = self._linear(block.conv_shortcut, total)
        x = self._convolve(block.conv1, normed)
        del normed
        return self._causal(block.conv2, x, block.norm2).plus(total)

    def _attention(self, block: Any, x: Sum) -> Sum:
        total, normed = self._input(x, norm=block.norm, has_total=True, has_silu=False)
        pixels = self._linear(block.to_qkv, normed).flatten(2, 3).flatten(0, 1)[:, None]
        q, k, v = pixels.chunk(3, -1)
        attended = F.scaled_dot_product_attention(q, k, v)
        return Sum(self._linear(block.proj, attended).view(total.shape), None, total)

    def _resample(self, layer: Any, x: Sum) -> Sum:
        """The first frame is neither doubled nor merged with another."""
        spatial, temporal = layer.resample[1], getattr(layer, "time_conv", None)
        if layer.mode.startswith("upsample"):
            split = 1 if temporal is None or self._is_first else 2
            if split == 2:
                x = self._causal(temporal, x)
            return self._convolve(spatial, self._input(x, split=split, zoom=1)[1])
        x = self._convolve(spatial, self._input(x, border=1)[1])
        if temporal is None:
            return x
        if self._is_first:
            return Sum(self._input(x, temporal, has_total=True)[0])
        return self._causal(temporal, x)

    def _in_turn(self, layers: list[Any], x: Sum) -> Sum:
        for layer in layers:
            x = x if layer is None else self._call(layer, x)
        return x

    def _middle(self, block: Any, x: Sum) -> Sum:
        pairs = zip(block.attentions, block.resnets[1:], strict=True)
        return self._in_turn([block.resnets[0], *(one for pair in pairs for one in pair)], x)

    def _up(self, block: Any, x: Sum) -> Sum:
        return self._in_turn([*block.resnets, *(block.upsamplers or ())], x)

    def _up_with_shortcut(self, block: Any, x: Sum) -> Sum:
        if block.upsampler is None:
            return self._in_turn(block.resnets, x)
        start = self._added(x)
        x = self._in_turn([*block.resnets, block.upsampler], Sum(start))
        return x.plus(_spread(block.avg_shortcut, start)[:, -x.x.shape[1] :])

    def _down_with_shortcut(self, block: Any, x: Sum) -> Sum:
        start = self._added(x)
        x = self._in_turn([*block.resnets, block.downsampler], Sum(start))
        if x.residual is not None:
            x = Sum(self._added(x))
        return x.plus(_averaged(block.avg_shortcut, start))


def _spread(layer: Any, x: Tensor) -> Tensor:
    """`DupUp3D`: channels are repeated, and then dealt out among neighbouring pixels."""
    repeated = x[..., None].expand(*x.shape, layer.repeats)
    dealt = repeated.reshape(*x.shape[:4], -1, layer.factor_t, layer.factor_s, layer.factor_s)
    return dealt.permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(5, 6).flatten(3, 4).flatten(1, 2)


def _averaged(layer: Any, x: Tensor) -> Tensor:
    """`AvgDown3D`: neighbouring pixels become channels, of which runs are averaged."""
    if missing := -x.shape[1] % layer.factor_t:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, missing, 0))
    for axis, factor in ((3, layer.factor_s), (2, layer.factor_s), (1, layer.factor_t)):
        x = x.unflatten(axis, (-1, factor))
    gathered = x.permute(0, 1, 3, 5, 7, 2, 4, 6)
    return gathered.reshape(*gathered.shape[:4], -1, layer.group_size).mean(-1)


LAYERS: dict[type, Callable[[Video, Any, Sum], Sum]] = {
    stock.WanResidualBlock: Video._residual_block,
    stock.WanAttentionBlock: Video._attention,
    stock.WanResample: Video._resample,
    stock.WanMidBlock: Video._middle,
    stock.WanUpBlock: Video._up,
    stock.WanResidualUpBlock: Video._up_with_shortcut,
    stock.WanResidualDownBlock: Video._down_with_shortcut,
}
