"""Routed attention, as SGLang's `sol_attn`, with its schedule and its options."""

from itertools import pairwise
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.attention.backends import sol_attn as theirs
from torch import Tensor

from jitkern import ops
from jitkern.ops._attention.bshd import attend_bshd


class Impl(theirs.SolAttnImpl):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any) -> Any:
        config, tokens = theirs._get_sol_attn_runtime_config(), key.shape[1]
        if self.causal or self._should_use_dense():
            precision = "8bit" if config["dense_backend"] == "sage_attn" else "16bit"
            return attend_bshd(query, key, value, self.causal, self.softmax_scale, precision)[0]
        if (rule := config["thresh_type"]) != "diag":
            raise NotImplementedError(f'jitkern routes by thresh_type "diag", not {rule!r:.80}')
        start, count = config["sink_start"], config["sink_tokens"]
        start = max(tokens - count, 0) if start is None else start
        exact = [(start, min(start + count, tokens))] if count and start < tokens else ()
        return ops.routed_attention(
            query, key, value, threshold=config["tau"], exact=exact, scale=self.softmax_scale
        )

    def forward_varlen(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        cu_seqlens: Tensor,
        max_seqlen: int,
        cu_seqlens_host: tuple[int, ...] | None = None,
    ) -> Tensor:
        out = torch.zeros_like(query)
        for start, end in pairwise(cu_seqlens_host or cu_seqlens.tolist()):
            if start < end:
                q, k, v = (x[None, start:end] for x in (query, key, value))
                out[start:end] = self.forward(q, k, v, None)[0]
        return out


class Backend(theirs.SolAttnBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
