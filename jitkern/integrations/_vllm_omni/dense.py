"""Dense attention, as vLLM-Omni's `TORCH_SDPA`."""

from typing import Any

from torch import Tensor
from vllm_omni.diffusion.attention.backends import sdpa as theirs

from jitkern.ops._attention.attention import attend


class Impl(theirs.SDPAImpl):
    def forward_cuda(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Tensor:
        if (mask := attn_metadata and attn_metadata.attn_mask) is not None:
            mask = theirs._maybe_reshape_attn_mask(query, key, mask)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        options = 0.0, self.causal, self.softmax_scale, True, "16bit", False, True
        return attend(q, k, v, mask, *options)[0]


class Backend(theirs.SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
