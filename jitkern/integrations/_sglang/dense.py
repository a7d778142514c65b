"""Dense attention, as SGLang's `torch_sdpa`."""

from typing import Any

from sglang.multimodal_gen.runtime.layers.attention.backends.sdpa import SDPABackend, SDPAImpl
from torch import Tensor

from jitkern.ops._attention.bshd import attend_bshd


class Impl(SDPAImpl):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any) -> Any:
        if self.causal and query.shape[1] != key.shape[1]:  # where its queries are the last tokens
            return super().forward(query, key, value, attn_metadata)
        return attend_bshd(
            query, key, value, self.causal, self.softmax_scale, dropout=self.dropout
        )[0]


class Backend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
