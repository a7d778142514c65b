"""NATTEN's layers, whose checkpoints load as they are."""

from torch import Tensor, nn

from jitkern.ops._neighborhood.natten import Flags, Sizes, parse_options

from .functional import neighborhood_attention_generic


class _NeighborhoodAttention(nn.Module):
    na_dim: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        is_causal: Flags = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"{name}: {num_heads} heads must divide embed_dim, {embed_dim}")
        options = parse_options(name, self.na_dim, kernel_size, stride, dilation, is_causal)
        self.kernel_size, self.stride, self.dilation, self.is_causal = options
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, qkv_bias)
        self.proj, self.proj_drop = nn.Linear(embed_dim, embed_dim), nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != self.na_dim + 2 or x.shape[-1] != self.embed_dim:
            wanted = f"a batch, {self.na_dim} axes of tokens and {self.embed_dim} channels"
            raise ValueError(f"{type(self).__name__} takes {wanted}, not {list(x.shape)}")
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).unbind(-3)
        options = self.kernel_size, self.stride, self.dilation, self.is_causal, self.scale
        attended = neighborhood_attention_generic(q, k, v, *options)
        out: Tensor = self.proj_drop(self.proj(attended.flatten(-2)))
        return out


class NeighborhoodAttention1D(_NeighborhoodAttention):
    na_dim = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    na_dim = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    na_dim = 3
