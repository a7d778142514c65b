"""Dense attention, as SGLang's `torch_sdpa`."""

from typing import Any

from sglang.multimodal_gen.runtime.layers.attention.backends.sdpa import SDPABackend, SDPAImpl
from torch import Tensor

from jitkern.ops._attention.attention import attend


class Impl(SDPAImpl):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any) -> Any:
        if self.causal and query.shape[1] != key.shape[1]:  # where its queries are the last tokens
            return super().forward(query, key, value, attn_metadata)
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        options = self.dropout, self.causal, self.softmax_scale, True, "16bit", False, True
        return attend(q, k, v, None, *options)[0]


class Backend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
