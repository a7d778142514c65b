// The tensors that go by query, and how a warp's finished rows reach them.
#pragma once

#include "warp_rows.cuh"
#include "warp_softmax.cuh"

namespace block_sparse {

using namespace warpwide;

struct Queries {
  Strided<const T> q, gate;
  Strided<T> out, fine;
  float* lse;
  const float *coarse, *tail_logits;
  const int* tokens;
  float4* partials;
  bool has_fine, has_lse, has_coarse, has_tail, has_gate, has_tokens;
  float scale;

  // The share of a row's softmax that its tail takes. The row's place is as in `lse`, and `log_sum`
  // is that of its other keys, in base 2.
  __device__ float tail_share(i64 place, float log_sum) const {
    return __fdividef(1, 1 + fast_exp2(log_sum - __ldg(tail_logits + place)));
  }

  // Adds the coarse term of query block `block()`, which counts through all batches and heads. With
  // a tail, that term is its value, and `shares` are the rows' from `tail_share`.
  template <class Work, class Block>
  __device__ void store(float (&acc_o)[DIM / 2], const Work& work, Block block,
                        const int (&tokens)[2], const float (&shares)[2]) const {
    u32 rows[DIM / 4];
    if (has_coarse) {
      if (has_fine) {
        pack_all<T>(acc_o, rows);
        store_rows(rows, fine.of(work), fine.token, tokens);
      }
      const float2* terms = reinterpret_cast<const float2*>(coarse + block() * DIM);
      const auto add = [&](int i, float2 factor, float rest) {
        const float2 term = __ldg(terms + i / 2 * 4 + threadIdx.x % 4);
        acc_o[2 * i] = fmaf(term.x, factor.x, rest * acc_o[2 * i]);
        acc_o[2 * i + 1] = fmaf(term.y, factor.y, rest * acc_o[2 * i + 1]);
      };
      // A loop for each case, since the tensor cores stand idle meanwhile.
      if (has_gate) {
        load_rows(rows, gate.of(work), gate.token, tokens);
#pragma unroll
        for (int i = 0; i < DIM / 4; ++i) add(i, unpack<T>(rows[i]), 1);
      } else {
#pragma unroll
        for (int i = 0; i < DIM / 4; ++i) {
          const float share = has_tail ? shares[i % 2] : 1;
          add(i, {share, share}, has_tail ? 1 - share : 1);
        }
      }
    }
    pack_all<T>(acc_o, rows);
    store_rows(rows, out.of(work), out.token, tokens);
  }
};

}  // namespace block_sparse
