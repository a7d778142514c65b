"""Video sparse attention, as SGLang's `video_sparse_attn` but with no copies in tile order."""

import math
from typing import Any

from sglang.multimodal_gen.runtime.layers.attention.backends import video_sparse_attn as theirs
from torch import Tensor

from jitkern import ops


class Impl(theirs.VideoSparseAttentionImpl):
    def preprocess_qkv(self, qkv: Tensor, attn_metadata: Any) -> Tensor:
        tokens = math.prod(
            attn_metadata.dit_seq_shape
        )  # the rest is sequence parallelism's padding
        return qkv if qkv.shape[1] == tokens else qkv[:, :tokens]

    def postprocess_output(self, output: Tensor, attn_metadata: Any) -> Tensor:
        return output

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, gate_compress: Tensor, attn_metadata: Any
    ) -> Tensor:
        return ops.joint_video_sparse_attn(
            query,
            key,
            value,
            grid=attn_metadata.dit_seq_shape,
            sparsity=attn_metadata.VSA_sparsity,
            tile_size=theirs.VSA_TILE_SIZE,
            gate=gate_compress,
        )


class Backend(theirs.VideoSparseAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
