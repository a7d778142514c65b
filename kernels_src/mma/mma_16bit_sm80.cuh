// The mainloop's format for keys and values in 16 bits, which are read where they lie.
#pragma once

#include "mma_mainloop_sm80.cuh"

namespace mma {

template <> struct Format<16> {
  using Weights = u32[STRIPS][KEYS / 4];
  using Queries = QueryOperands<DIM / 16, DIM == 128 ? 2 : 0>;

  // A buffer is one or two panels of swizzled rows.
  static constexpr int PANEL_BYTES = KEYS * ROW_BYTES, BUFFER_BYTES = 2 * KEYS * DIM;
  static constexpr int SHARED_BYTES = 4 * BUFFER_BYTES + Queries::BYTES;

  const u32 memory;
  const Head& head;
  const float scale;
  Queries q{memory + 4 * BUFFER_BYTES};
  Strip strips[STRIPS];

  __device__ u32 keys(int stage) const { return memory + stage * BUFFER_BYTES; }
  __device__ u32 values(int stage) const { return keys(2 + stage); }

  // Which of a half's keys a thread's score is for.
  __device__ static int key_of(int score) {
    return score / 4 * 8 + threadIdx.x % 4 * 2 + score % 2;
  }

  // `signs` flips those of each pair of elements.
  __device__ void load_queries(int strip, const T* rows, i64 stride, const int (&tokens)[2],
                               u32 signs) {
    u32 pairs[DIM / 4];
    load_rows(pairs, rows, stride, tokens, head.size);
#pragma unroll
    for (u32& pair : pairs) pair ^= signs;
    q.store(strip, pairs);
  }

  // Eight lanes take a row of a panel. Padding, and channels past the head's size, become zeros.
  template <class Tile>
  __device__ void copy(u32 to, const char* from, u32 stride, const Tile& tile) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    to += swizzled(row, chunk), from += 16 * chunk;
#pragma unroll
    for (int i = 0; i < KEYS; i += JITKERN_THREADS / 8) {
      const char* token = from + u64(tile.first(i / HALF) + i % HALF + row) * stride;
      const bool is_real = tile.is_real(i / HALF, i % HALF + row);
#pragma unroll
      for (int panel = 0; panel < DIM / 64; ++panel) {
        cp_async_or_zero(to + i * ROW_BYTES + panel * PANEL_BYTES, token + panel * ROW_BYTES,
                         is_real && (head.size == DIM || 64 * panel + 8 * chunk < head.size));
      }
    }
  }

  // A lane's row for `ldmatrix`, so many sixteens of keys and of channels on from its `first`.
  __device__ static u32 fragment(u32 first, int keys, int channels) {
    return (first ^ channels % 4 * 32) + channels / 4 * PANEL_BYTES + 16 * keys * ROW_BYTES;
  }

  template <class Tile> __device__ void copy_tile(int stage, const Tile& tile) const {
    copy(keys(stage), head.k, head.k_token, tile);
    copy(values(stage), head.v, head.v_token, tile);
  }

  template <class Tile> __device__ void gemm_qk(int stage, const Tile&, Scores& scores) const {
    const int lane = threadIdx.x % 32;
    const u32 first = swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < STRIPS * KEYS / 2; ++i) scores[i % STRIPS][i / STRIPS] = 0;
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      u32 a[STRIPS][4], b[4];
      q.load(step, a);
#pragma unroll
      for (int n = 0; n < KEYS / 16; ++n) {
        ldmatrix(b, keys(stage) + fragment(first, n, step));
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; ++i) {
          mma_16bit<T>(scores[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b + i % 2 * 2);
        }
      }
    }
  }

  __device__ float to_logit(float score, int, int, int) const { return score * scale; }

  template <bool AreLogits> __device__ void softmax(Scores& scores, Weights& weights) {
    PerRow tile_max[STRIPS], rescale;
    float factors[STRIPS];
    bool has_grown = false;
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      factors[s] = AreLogits ? 1 : scale;
      has_grown |= strips[s].needs_rescale(scores[s], factors[s], tile_max[s]);
    }
    if (has_grown) {
#pragma unroll
      for (int s = 0; s < STRIPS; ++s) {
        strips[s].update_row_max(tile_max[s], rescale);
        strips[s].rescale_o(rescale);
        if (!AreLogits) factors[s] = Strip::scale_if_huge(scores[s], scale, tile_max[s]);
      }
    }
#pragma unroll
    for (int i = 0; i < STRIPS * KEYS / 4; ++i) {
      const int s = i % STRIPS;
      const float2 pair = strips[s].exp_pair(scores[s], i / STRIPS * 2, factors[s]);
      weights[s][i / STRIPS] = pack<T>(pair.x, pair.y);
    }
  }

  __device__ void gemm_pv(int stage, const Weights& weights, int) {
    const u32 first = swizzled(threadIdx.x % 16, threadIdx.x / 16 % 2);
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
#pragma unroll
      for (int n = 0; n < DIM / 16; ++n) {
        u32 b[4];
        ldmatrix_trans(b, values(stage) + fragment(first, step, n));
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; ++i) {
          float* sums = strips[i / 2].acc_o + 8 * n + i % 2 * 4;
          mma_16bit<T>(sums, weights[i / 2] + 4 * step, b + i % 2 * 2);
        }
      }
    }
  }

  __device__ float logit_base(int strip, int r) const { return strips[strip].row_max[r]; }
  __device__ void normalise(int strip, const PerRow& inverse) { strips[strip].rescale_o(inverse); }
};

}  // namespace mma
