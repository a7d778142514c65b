// One warpgroup's 16-bit attention for 64 queries that it holds in registers. It works out a slab's
// softmax while the tensor cores add the values of the slab before.
//
// Most slabs are not searched for their largest score. They are weighed against the reference as it
// stands, and their sums show afterwards whether it has to rise. In the rare case that fp32 could
// not hold those weights, the slab is scored again.
#pragma once

#include "hopper_softmax.cuh"

namespace hopper {

// How `Rows` rows of a head lie in shared memory: in panels of up to 64 channels, each swizzled.
template <int Dim, int Rows> struct Panels {
  static constexpr int CHANNELS = Dim < ROW_ELEMENTS ? Dim : ROW_ELEMENTS, WIDTH = 2 * CHANNELS;
  static constexpr int COUNT = Dim / CHANNELS, PANEL_BYTES = Rows * WIDTH;
  static constexpr int BYTES = COUNT * PANEL_BYTES;
};

// A slab is the first `Keys` of a buffer's `Rows`. With `Blind`, a row may go through slabs before
// it meets its first key.
template <class Element, int Dim, int Keys, int Rows = Keys, bool Blind = false>
struct Overlap : Softmax<Dim> {
  using Base = Softmax<Dim>;
  using Base::out, Base::reference, Base::sum, Base::row_of;
  using PerRow = typename Base::PerRow;
  using Layout = Panels<Dim, Rows>;

  // Bounds on the sum of a thread's weights in one slab: what fp16 holds, and what can be rescaled.
  static constexpr float NARROW_SUM = 0x1p15f, WIDE_SUM = 0x1p100f;

  u32 q[Dim / 4], weights[Keys / 4];
  float scores[Keys / 2], scale;
  PerRow added;

  __device__ void start_scores(u32 keys) {
    const auto k = Swizzled<Layout::WIDTH>::at(keys);
    begin_products();
    multiply<Element, Keys, true, false>(scores, q, k);
#pragma unroll
    for (int step = 1; step < Dim / 16; ++step) {
      multiply<Element, Keys, true>(scores, q + 4 * step,
                                    k.plus(step / 4 * Layout::PANEL_BYTES + step % 4 * 32));
    }
    commit_products();
  }

  __device__ void start_values(u32 values) {
    const auto v = Swizzled<Layout::WIDTH>::at(values, Layout::PANEL_BYTES);
    begin_products();
#pragma unroll
    for (int step = 0; step < Keys / 16; ++step) {
      multiply<Element, Dim>(out, weights + 4 * step, v.plus(step * 16 * Layout::WIDTH));
    }
    commit_products();
  }

  __device__ void finish_values() {
    wait_for_products();
    pin(out);
    pin(weights);
  }

  // Weighs the scores against their largest. No values may be under way.
  __device__ void weigh_exactly() {
    PerRow top, shrink;
    float factor = scale;
    if (this->outgrown(scores, scale, top)) {
      this->raise_reference(top, shrink);
      this->shrink_out(shrink);
      factor = this->scale_if_huge(scores, scale, top);
    }
    exponentiate(factor);
    keep_weights();
  }

  __device__ bool has_first_keys(const u32 (&masks)[2]) const {
    return __any_sync(ALL_LANES, (is_blind(0) && masks[0]) | (is_blind(1) && masks[1]));
  }

  // Gives a reference to the rows that meet their first keys. They have no sums yet to rescale.
  __device__ void open_eyes() {
    PerRow top;
    Base::find_tops(scores, top);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float found = max_in_quad(fmaxf(reference[row], top[row] * scale));
      if (is_blind(row)) reference[row] = found;
    }
  }

  __device__ void exponentiate(float factor) {
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, -reference[row_of(i)]));
    }
    Base::add_rows(scores, added);
    pin(scores);
  }

  // After `exponentiate`: waits for the values under way, and keeps the new weights. False if their
  // slab has to be scored again.
  __device__ bool settle(int group) {
    // The vote also keeps ptxas from moving the wait in front of the exponentials.
    const bool has_grown = any_row_passes(group, NARROW_SUM);
    finish_values();
    if (has_grown) {
      if (any_row_passes(group, WIDE_SUM)) return false;
      PerRow shrink;
      this->raise_reference({reference[0] + __log2f(added[0]), reference[1] + __log2f(added[1])},
                            shrink);
      this->shrink_out(shrink);
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) scores[i] *= shrink[row_of(i)];
      added[0] *= shrink[0], added[1] *= shrink[1];
    }
    keep_weights();
    return true;
  }

 private:
  __device__ bool is_blind(int row) const { return Blind && reference[row] == Base::NO_REFERENCE; }

  // A NaN passes no bound, since a second try would not mend it.
  __device__ bool any_row_passes(int group, float bound) const {
    const auto passes = [&](int r) {
      return added[r] > (fabsf(reference[r]) > Base::HUGE_LOGIT && !is_blind(r) ? -1 : bound);
    };
    return any_in_group(group, passes(0) | passes(1));
  }

  __device__ void keep_weights() {
    sum[0] += added[0], sum[1] += added[1];
    pack_all<Element>(scores, weights);
  }
};

}  // namespace hopper
