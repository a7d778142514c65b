"""What the sparse patch needs to know of a kind of model."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor

from jitkern.integrations.diffusers._attention import SparseProcessor


class Adapter:
    """The model's `rope` carries the layout to the processors, as more items of its result."""

    models: ClassVar[tuple[type, ...]]
    processor: ClassVar[type[SparseProcessor]]
    direction: ClassVar[int] = -1  # in which the timesteps of a request move
    trained_sparsity: ClassVar[float] = 0.8  # of FastVideo's checkpoints, which do not record it
    is_trained_on_tokens: ClassVar[bool] = False  # see `Schedule.counts_tokens`
    masks_every_pair: ClassVar[bool] = False  # of tokens, which dense attention leaves to PyTorch

    def attentions(self, model: Any) -> Iterator[tuple[str, int, Any]]:
        """The name, the layer's number and the attention of each block."""
        for layer, block in enumerate(model.transformer_blocks):
            yield f"transformer_blocks.{layer}", layer, block.attn

    def before_step(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """The video's timestep, from the arguments of the model's call."""
        timestep: Tensor = args[1] if len(args) > 1 else kwargs["timestep"]
        return timestep

    def layout(self, rope: Any, rope_input: Tensor) -> tuple[Tensor, ...]:
        """The first fields of `Tokens`."""
        raise NotImplementedError


def grid_of(latents: Tensor, patch_size: Sequence[int]) -> Tensor:
    sides = zip(latents.shape[2:], patch_size, strict=True)
    return latents.new_empty(0, *(length // side for length, side in sides))


def project(attn: Any, x: Tensor) -> list[Tensor]:
    if attn.fused_projections:
        return list(attn.to_qkv(x).chunk(3, dim=-1))
    return [to(x) for to in (attn.to_q, attn.to_k, attn.to_v)]
