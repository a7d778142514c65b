// One warpgroup's 16-bit attention for 64 queries that it holds in registers. It works out a KV
// tile's softmax while the tensor cores multiply P V for the one before.
//
// Most KV tiles are not searched for their largest score. Their weights are taken against the row
// max as it stands, and their sums show afterwards whether it has to rise. In the rare case that
// fp32 could not hold those weights, the KV tile is scored again.
#pragma once

#include "hopper_wgmma.cuh"
#include "warp_softmax.cuh"

namespace hopper {

// How `Rows` rows of a head lie in shared memory: in panels of up to 64 channels, each swizzled.
template <int Dim, int Rows> struct Panels {
  static constexpr int CHANNELS = Dim < ROW_ELEMENTS ? Dim : ROW_ELEMENTS, WIDTH = 2 * CHANNELS;
  static constexpr int COUNT = Dim / CHANNELS, PANEL_BYTES = Rows * WIDTH;
  static constexpr int BYTES = COUNT * PANEL_BYTES;
};

// A KV tile is the first `Keys` of a buffer's `Rows`. With `LateKeys`, a row may go through KV
// tiles before it meets its first key.
template <class Element, int Dim, int Keys, int Rows = Keys, bool LateKeys = false>
struct Overlap : Softmax<Dim> {
  using Base = Softmax<Dim>;
  using Base::acc_o, Base::row_max, Base::row_sum, Base::row_of;
  using PerRow = typename Base::PerRow;
  using Layout = Panels<Dim, Rows>;

  // Bounds on the sum of a thread's weights in one KV tile: what fp16 holds, and what can be
  // rescaled.
  static constexpr float NARROW_SUM = 0x1p15f, WIDE_SUM = 0x1p100f;

  u32 q[Dim / 4], weights[Keys / 4];
  float scores[Keys / 2], scale;
  PerRow tile_sum;

  __device__ void start_qk(u32 keys) {
    const auto k = SwizzledDescriptor<Layout::WIDTH>::at(keys);
    wgmma_fence();
    wgmma_rs<Element, Keys, true, false>(scores, q, k);
#pragma unroll
    for (int step = 1; step < Dim / 16; ++step) {
      wgmma_rs<Element, Keys, true>(scores, q + 4 * step,
                                    k.plus(step / 4 * Layout::PANEL_BYTES + step % 4 * 32));
    }
    wgmma_commit();
  }

  __device__ void start_pv(u32 values) {
    const auto v = SwizzledDescriptor<Layout::WIDTH>::at(values, Layout::PANEL_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Keys / 16; ++step) {
      wgmma_rs<Element, Dim>(acc_o, weights + 4 * step, v.plus(step * 16 * Layout::WIDTH));
    }
    wgmma_commit();
  }

  __device__ void finish_pv() {
    wgmma_wait();
    fence_operand(acc_o);
    fence_operand(weights);
  }

  // The softmax that searches the scores for their largest. No P V may be under way.
  __device__ void softmax_exact(float factor) {
    PerRow tile_max, rescale;
    if (this->needs_rescale(scores, factor, tile_max)) {
      this->update_row_max(tile_max, rescale);
      this->rescale_o(rescale);
      factor = this->scale_if_huge(scores, factor, tile_max);
    }
    exponentiate(factor);
    keep_weights();
  }

  __device__ bool has_first_keys(const u32 (&masks)[2]) const {
    return __any_sync(ALL_LANES, (has_no_max(0) && masks[0]) | (has_no_max(1) && masks[1]));
  }

  // Gives a row max to the rows that meet their first keys. They have no sums yet to rescale.
  __device__ void init_row_max() {
    PerRow tile_max;
    Base::find_tile_max(scores, tile_max);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float found = max_in_quad(fmaxf(row_max[row], tile_max[row] * scale));
      if (has_no_max(row)) row_max[row] = found;
    }
  }

  __device__ void exponentiate(float factor) {
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, -row_max[row_of(i)]));
    }
    Base::sum_rows(scores, tile_sum);
    fence_operand(scores);
  }

  // After `exponentiate`: waits for the P V under way, and keeps the new weights. False if their
  // KV tile has to be scored again.
  __device__ bool finish_softmax(int group) {
    // The vote also keeps ptxas from moving the wait in front of the exponentials.
    const bool has_grown = any_row_passes(group, NARROW_SUM);
    finish_pv();
    if (has_grown) {
      if (any_row_passes(group, WIDE_SUM)) return false;
      PerRow rescale;
      this->update_row_max({row_max[0] + __log2f(tile_sum[0]), row_max[1] + __log2f(tile_sum[1])},
                           rescale);
      this->rescale_o(rescale);
#pragma unroll
      for (int i = 0; i < Keys / 2; ++i) scores[i] *= rescale[row_of(i)];
      tile_sum[0] *= rescale[0], tile_sum[1] *= rescale[1];
    }
    keep_weights();
    return true;
  }

 private:
  __device__ bool has_no_max(int row) const { return LateKeys && row_max[row] == Base::NO_MAX; }

  // A NaN passes no bound, since a second try would not mend it.
  __device__ bool any_row_passes(int group, float bound) const {
    const auto passes = [&](int r) {
      return tile_sum[r] > (fabsf(row_max[r]) > Base::HUGE_LOGIT && !has_no_max(r) ? -1 : bound);
    };
    return any_in_group(group, passes(0) | passes(1));
  }

  __device__ void keep_weights() {
    row_sum[0] += tile_sum[0], row_sum[1] += tile_sum[1];
    pack_all<Element>(scores, weights);
  }
};

}  // namespace hopper
