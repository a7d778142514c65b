// One warpgroup's attention for 64 queries, a KV tile at a time, with an online softmax.
//
// Q, K and V lie in shared memory as swizzled rows of 64 elements. A head of 128 is two such
// panels, one after the other.
#pragma once

#include "hopper_wgmma.cuh"
#include "warp_softmax.cuh"

namespace hopper {

template <class Element, int Dim, int Keys> struct Attention : Softmax<Dim> {
  using Softmax<Dim>::acc_o;

  static constexpr int PANELS = Dim / ROW_ELEMENTS;
  // The products take keys in eights for Q K^T and in sixteens for P V.
  static constexpr int K_ROWS = (Keys + 7) / 8 * 8;
  static constexpr int V_ROWS = (Keys + 15) / 16 * 16;
  static constexpr int Q_PANEL_BYTES = 64 * ROW_BYTES;
  static constexpr int K_PANEL_BYTES = K_ROWS * ROW_BYTES;
  static constexpr int V_PANEL_BYTES = V_ROWS * ROW_BYTES;

  using Scores = float[K_ROWS / 2];
  using Weights = u32[V_ROWS / 4];

  __device__ static void start_qk(Scores& scores, Descriptor q, Descriptor k) {
    wgmma_fence();
    wgmma_ss<Element, false>(scores, q, k);
#pragma unroll
    for (int step = 1; step < Dim / 16; ++step) {
      const int panel = step / 4, along = step % 4 * 32;
      wgmma_ss<Element, true>(scores, q.plus(panel * Q_PANEL_BYTES + along),
                              k.plus(panel * K_PANEL_BYTES + along));
    }
    wgmma_commit();
  }

  __device__ static void finish_qk(Scores& scores) {
    wgmma_wait();
    fence_operand(scores);
  }

  __device__ void softmax(Scores& scores, float scale, Weights& weights) {
    float tile_max[2], rescale[2];
    if (this->needs_rescale(scores, scale, tile_max)) {
      this->update_row_max(tile_max, rescale);
      this->rescale_o(rescale);
      scale = this->scale_if_huge(scores, scale, tile_max);
    }
#pragma unroll
    for (int i = 0; i < K_ROWS / 2; i += 2) {
      const float2 pair = this->exp_pair(scores, i, scale);
      weights[i / 2] = pack<Element>(pair.x, pair.y);
    }
    // V's rows past K_ROWS are zeros, so any finite weight will do. With constant ones, ptxas 13.5
    // spills this fragment and then serialises every product.
#pragma unroll
    for (int i = K_ROWS / 4; i < V_ROWS / 4; ++i) weights[i] = weights[i - 2];
  }

  // Volatile, or the zeros would be set early and be live beside the scores, which would spill.
  __device__ static void ignore(Weights& weights) {
#pragma unroll
    for (u32& pair : weights) asm volatile("mov.b32 %0, 0;" : "=r"(pair));
  }

  __device__ void gemm_pv(Weights& weights, Descriptor v) {
    fence_operand(weights);
    fence_operand(acc_o);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < V_ROWS / 16; ++step) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        wgmma_rs<Element>(acc_o + 32 * panel, weights + 4 * step,
                          v.plus(panel * V_PANEL_BYTES + step * 16 * ROW_BYTES));
      }
    }
    wgmma_commit();
    wgmma_wait();
    fence_operand(acc_o);
  }

  // Writes this warp's 16 finished rows, from `rows` on, in the layout of Q.
  __device__ void store(u32 rows) const {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) inverse[row] = __fdividef(1, this->quad_sum(row));
    const int lane = fresh_lane();
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      u32 fragment[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = acc_o + 8 * step + 2 * i;
        fragment[i] = pack<Element>(pair[0] * inverse[i % 2], pair[1] * inverse[i % 2]);
      }
      const u32 panel = rows + step / 4 * Q_PANEL_BYTES;
      stmatrix(panel + swizzled(lane % 16, step % 4 * 2 + lane / 16), fragment);
    }
    __syncwarp();
  }
};

}  // namespace hopper
