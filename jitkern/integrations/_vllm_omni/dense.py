"""Dense attention, as vLLM-Omni's `TORCH_SDPA`."""

from typing import Any

from torch import Tensor
from vllm_omni.diffusion.attention.backends import sdpa as theirs

from jitkern.ops._attention.bshd import attend_bshd


class Impl(theirs.SDPAImpl):
    def forward_cuda(
        self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None
    ) -> Tensor:
        if (mask := attn_metadata and attn_metadata.attn_mask) is not None:
            mask = theirs._maybe_reshape_attn_mask(query, key, mask)
        return attend_bshd(query, key, value, self.causal, self.softmax_scale, mask=mask)[0]


class Backend(theirs.SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
