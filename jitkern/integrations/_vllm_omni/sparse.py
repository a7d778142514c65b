"""Video sparse attention, as vLLM-Omni's `FASTVIDEO_VSA` but with no copies in tile order."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm_omni.diffusion.attention.backends import fastvideo_vsa as theirs

from jitkern import ops
from jitkern.ops._shared.checks import tile_counts


class Impl(theirs.FastVideoVSAImpl):
    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """MiniMax-H3 brings a subclass of theirs, which the layer requires to be one of ours."""
        return (cls is Impl and theirs.FastVideoVSAImpl in other.__mro__[1:]) or NotImplemented

    def forward_cuda(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Any:
        q, k, v = query, key, value
        if packed := attn_metadata and attn_metadata.packed_padding:
            q, k, v = q[:, : packed.q_length], k[:, : packed.kv_length], v[:, : packed.kv_length]
        if reason := self._fallback_reason(q, k, v, attn_metadata):
            return self._fallback(query, key, value, attn_metadata, reason)
        extra = attn_metadata.extra
        grid, gate = extra["vsa_dit_seq_shape"], extra.get("gate_compress")
        sees_all = self.topk == math.prod(tile_counts(grid, self.block_size))
        if sees_all and not extra.get("preserve_vsa_all_blocks"):
            return self._fallback(query, key, value, attn_metadata, "topk keeps every block")
        if packed and gate is not None:
            gate = gate[:, : packed.q_length]
        out = ops.joint_video_sparse_attn(
            q, k, v, grid=grid, topk=self.topk, tile_size=self.block_size, gate=gate
        )
        return F.pad(out, (0, 0, 0, 0, 0, query.shape[1] - q.shape[1])) if packed else out


class Backend(theirs.FastVideoVSABackend):
    @classmethod
    def validate_available(cls) -> None:
        """It needs no other package."""

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
