// One warp's online softmax for 16 queries, and the weighted sum of values that goes with it.
//
// Of each 8 columns j of scores or sums, lane l holds columns 2(l % 4) and the next: in places 4j
// and 4j + 1 for row l / 4, and in the next two for 8 rows down. So do wgmma and mma.sync.
#pragma once

#include "warp_basics.cuh"

namespace warpwide {

__device__ inline float minus_infinity() { return __int_as_float(0xFF800000); }

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The largest of the values that the four lanes of a row hold, and their sum.
__device__ inline float max_in_quad(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

__device__ inline float sum_in_quad(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Throughout, `scale` is positive and includes log2(e).
template <int Dim> struct Softmax {
  // How far, in powers of two, a score may pass the row max before the sums are rescaled.
  // Weights up to 2^8 fit fp16, and most KV tiles then need no shuffle and no rescaling.
  static constexpr float RESCALE_THRESHOLD = 8;
  // Past this, rounding the row max moves it by enough to ruin the weights (`scale_if_huge`).
  static constexpr float HUGE_LOGIT = 1 << 22;
  // Finite, so that a KV tile with no visible key gives weights of zero rather than NaN.
  static constexpr float NO_MAX = -1e38f;

  using PerRow = float[2];

  float acc_o[Dim / 2] = {};
  PerRow row_max = {NO_MAX, NO_MAX};  // raised lazily, so a score may lie above it
  PerRow row_sum = {};

  __device__ static constexpr int row_of(int score) { return score / 2 % 2; }

  template <int N>
  __device__ static void find_tile_max(const float (&scores)[N], PerRow& tile_max) {
    float most[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < N; ++i) most[i % 4] = fmaxf(most[i % 4], scores[i]);
    tile_max[0] = fmaxf(most[0], most[1]), tile_max[1] = fmaxf(most[2], most[3]);
  }

  template <int N> __device__ static void sum_rows(const float (&weights)[N], PerRow& tile_sum) {
    float sums[4] = {weights[0], weights[1], weights[2], weights[3]};
#pragma unroll
    for (int i = 4; i < N; ++i) sums[i % 4] += weights[i];
    tile_sum[0] = sums[0] + sums[1], tile_sum[1] = sums[2] + sums[3];
  }

  // Bit i of a row's mask says whether it sees the i-th of this thread's keys.
  template <int N> __device__ static void apply_mask(float (&scores)[N], const u32 (&masks)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        if (!(masks[row] & 1u << i)) scores[i / 2 * 4 + row * 2 + i % 2] = minus_infinity();
      }
    }
  }

  // Whether any row of the warp needs a higher max. `tile_max` gets this thread's largest scores.
  template <int N>
  __device__ bool needs_rescale(const float (&scores)[N], float scale, PerRow& tile_max) const {
    find_tile_max(scores, tile_max);
    tile_max[0] *= scale, tile_max[1] *= scale;
    // A huge score that is anywhere near the row max counts as above it.
    const auto excess = [&](int row) {
      return fmaf(fabsf(tile_max[row]), RESCALE_THRESHOLD / HUGE_LOGIT,
                  tile_max[row] - row_max[row]);
    };
    return __any_sync(ALL_LANES, fmaxf(excess(0), excess(1)) > RESCALE_THRESHOLD);
  }

  // `exp_pair` takes the rounded row max from an unrounded product, so the top score would not
  // weigh 1. Huge scores are therefore scaled, and rounded, here. Returns the scale still to apply.
  template <int N>
  __device__ static float scale_if_huge(float (&scores)[N], float scale, const PerRow& tile_max) {
    const auto is_huge = [](float x) { return fabsf(x) > HUGE_LOGIT && x > minus_infinity(); };
    if (!__any_sync(ALL_LANES, is_huge(tile_max[0]) || is_huge(tile_max[1]))) return scale;
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = __fmul_rn(scores[i], scale);
    return 1;
  }

  // `rescale` must reach `rescale_o` before the next weights are added.
  __device__ void update_row_max(const PerRow& tile_max, PerRow& rescale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = max_in_quad(fmaxf(row_max[row], tile_max[row]));
      rescale[row] = fast_exp2(row_max[row] - new_max);
      row_max[row] = new_max;
      row_sum[row] *= rescale[row];
    }
  }

  __device__ void rescale_o(const PerRow& rescale) {
#pragma unroll
    for (int i = 0; i < Dim / 2; ++i) acc_o[i] *= rescale[row_of(i)];
  }

  // The weights of scores i and i + 1, which join their row's sum.
  __device__ float2 exp_pair(const float* scores, int i, float scale) {
    const float low = fast_exp2(fmaf(scores[i], scale, -row_max[row_of(i)]));
    const float high = fast_exp2(fmaf(scores[i + 1], scale, -row_max[row_of(i)]));
    row_sum[row_of(i)] += low + high;
    return {low, high};
  }

  __device__ float quad_sum(int row) const { return sum_in_quad(row_sum[row]); }

  // Logits below NO_MAX leave no weights, and must not pass for a row with no keys. A negative
  // sum marks a row that has keys, until its first row max rescales that to zero.
  __device__ void expect_weights() {
#pragma unroll
    for (int row = 0; row < 2; ++row) row_sum[row] = row_max[row] == NO_MAX ? -1 : row_sum[row];
  }

  __device__ float checked_sum(int row) const {
    const float found = quad_sum(row);
    return found < 0 ? __int_as_float(0x7FFFFFFF) : found;
  }
};

}  // namespace warpwide
