// The steps of one warpgroup's 16-bit attention, on the KV tiles of a dense or a sparse kernel.
// Only the first KV tile is searched for its largest score.
//
// A `KvTile` has `wait_keys` and `wait_values`, which give their addresses. Its `mask` sets scores
// to -inf, or scales them and adds a bias. `scale` is then what is still to apply to each row.
#pragma once

#include "hopper_attention.cuh"
#include "hopper_overlap.cuh"

namespace hopper {

// Unless it `HoldsQueries` in registers, they stay in shared memory at `queries`.
template <class Element, int Dim, int Keys, bool HoldsQueries = true>
struct Math16bit : Overlap<Element, Dim, Keys> {
  using Base = Overlap<Element, Dim, Keys>;
  using Base::acc_o, Base::scores;

  u32 queries;

  __device__ void start_qk(u32 keys) {
    if constexpr (HoldsQueries) {
      Base::start_qk(keys);
    } else {
      forget(scores);
      const auto at = [](u32 rows) { return Descriptor::at(rows); };
      Attention<Element, Dim, Keys>::start_qk(scores, at(queries), at(keys));
    }
  }

  template <class KvTile> __device__ float take_scores(const KvTile& kv) {
    float scale[2] = {this->scale, this->scale};
    fence_operand(scores);
    if (kv.masked()) kv.template mask<2>(scores, scale);
    return scale[0];
  }

  template <class KvTile> __device__ void softmax_first(const KvTile& kv) {
    start_qk(kv.wait_keys());
    wgmma_wait();
    this->softmax_exact(take_scores(kv));
  }

  template <class KvTile> __device__ void start_next(const KvTile& previous, const KvTile& kv) {
    fence_operand(acc_o);
    start_qk(kv.wait_keys());
    this->start_pv(previous.wait_values());
  }

  // False if the KV tile has to be scored again.
  template <class KvTile> __device__ bool softmax_next(const KvTile&, const KvTile& kv, int group) {
    wgmma_wait<1>();
    this->exponentiate(take_scores(kv));
    return this->finish_softmax(group);
  }

  template <class KvTile> __device__ void gemm_last_pv(const KvTile& kv) {
    fence_operand(acc_o);
    this->start_pv(kv.wait_values());
    this->finish_pv();
  }

  __device__ float logit_base(int row) const { return this->row_max[row]; }
};

}  // namespace hopper
