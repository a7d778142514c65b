// The mainloop's format for keys and values in INT8, as block_quantise.py lays them out.
//
// A KV tile's weights are unsigned bytes, relative to its own largest, so that a row's one great
// weight cannot flush the rest of the row to zero. A row's fp32 sums are kept in units of its
// latest weights, so one multiply-add both rescales a sum and adds a product to it.
//
// sm_80 converts integers to floats no faster than it takes exponentials. So every product starts
// from the bits of BIAS, which makes its bits those of the float BIAS + product.
#pragma once

#include "mma_mainloop_sm80.cuh"

namespace mma {

template <> struct Format<8> {
  using Weights = u32[STRIPS][KEYS / 8];
  using Queries = QueryOperands<DIM / 32, 0>;

  static constexpr int BUFFER_BYTES = KEYS * DIM;
  static constexpr int SHARED_BYTES = 4 * BUFFER_BYTES + Queries::BYTES;

  static constexpr float BIAS = 0x1.8p23f;
  // The sums gather the bias too, which blurs what is added to them. They are rid of it this often,
  // and whenever it is so many times a thread's sum of weights, as after one great weight.
  static constexpr int BIASED_STEPS = 16;
  static constexpr float MOST_BIAS = 0x1p15f;
  // Rounding moves a KV tile's exponents by up to a unit of its dots. So the top weight is 250, and
  // a unit counts for little enough to keep that a byte. With more, INT8 has spoiled the logits.
  static constexpr float TOP_WEIGHT_LOG = 7.9657843f, LARGEST_SLOPE = 0x1p-6f;
  // A KV tile further below the row max counts as this far below, or the sums could overflow.
  static constexpr float LEAST_DEPTH = -40;

  const u32 memory;
  const Head& head;
  const float scale;
  Queries q{memory + 4 * BUFFER_BYTES};
  Strip strips[STRIPS];
  PerRow row_scale[STRIPS], centre_logit[STRIPS], bias[STRIPS] = {};
  PerRow depth[STRIPS] = {};  // the latest KV tile's top logit, less the row max
  PerRow rescale[STRIPS];     // to its units
  float key_scale[2];         // of each of its halves

  __device__ u32 keys(int stage) const { return memory + stage * BUFFER_BYTES; }
  __device__ u32 values(int stage) const { return keys(2 + stage); }

  __device__ static int key_of(int score) {
    return score / 8 * 16 + threadIdx.x % 4 * 4 + score / 4 % 2 * 2 + score % 2;
  }

  __device__ void load_queries(int strip, const T* rows, i64 stride, const int (&tokens)[2],
                               u32 signs) {
    uint2 fours[DIM / 8];
    u32 bytes[DIM / 8];
    load_fours(fours, rows, stride, tokens, head.size);
#pragma unroll
    for (uint2& four : fours) four.x ^= signs, four.y ^= signs;
    quantise_queries<T>(fours, head.statistics, scale, bytes, row_scale[strip],
                        centre_logit[strip]);
    q.store(strip, bytes);
  }

  // Padding is copied too, since any bytes will do.
  template <class Tile> __device__ static void copy(u32 to, const char* from, const Tile& tile) {
    to += 16 * threadIdx.x, from += 16 * threadIdx.x;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* rows = from + (Tile::IS_MASKED ? u64(tile.first(half)) * DIM
                                                 : u64(tile.first(0)) * DIM + half * HALF * DIM);
#pragma unroll
      for (int at = 0; at < HALF * DIM; at += 16 * JITKERN_THREADS) {
        cp_async_16(to + half * HALF * DIM + at, rows + at);
      }
    }
  }

  template <class Tile> __device__ void copy_tile(int stage, const Tile& tile) const {
    copy(keys(stage), head.k, tile);
    copy(values(stage), head.v, tile);
  }

  template <class Tile> __device__ void gemm_qk(int stage, const Tile& tile, Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      key_scale[half] = fabsf(__ldg(head.key_scales + tile.first(Tile::IS_MASKED ? half : 0)));
    }
    const u32 first = keys(stage) + threadIdx.x / 16 % 2 * 8 * DIM + threadIdx.x % 16 * 16;
#pragma unroll
    for (int i = 0; i < STRIPS * KEYS / 2; ++i) scores[i % STRIPS][i / STRIPS] = BIAS;
#pragma unroll
    for (int step = 0; step < DIM / 32; ++step) {
      u32 a[STRIPS][4], b[4];
      q.load(step, a);
#pragma unroll
      for (int n = 0; n < KEYS / 16; ++n) {
        ldmatrix(b, first + 16 * n * DIM + 256 * step);
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; ++i) {
          mma_8bit<true>(scores[i / 2] + 8 * n + i % 2 * 4, a[i / 2], b + i % 2 * 2);
        }
      }
    }
  }

  __device__ float to_logit(float score, int strip, int r, int half) const {
    return (score - BIAS) * (row_scale[strip][r] * key_scale[half]);
  }

  __device__ void remove_bias(int strip) {
#pragma unroll
    for (int i = 0; i < DIM / 2; ++i) strips[strip].acc_o[i] -= bias[strip][Strip::row_of(i)];
    bias[strip][0] = bias[strip][1] = 0;
  }

  // Of a row's scores. Biased dots are positive floats, which order as their bits do, and some
  // archs compare three integers at once.
  template <bool AreLogits> __device__ static float largest(const float* row) {
    const auto larger = [](float a, float b) {
      if constexpr (AreLogits) return max_or_nan(a, b);
      return __int_as_float(max(__float_as_uint(a), __float_as_uint(b)));
    };
    float most = row[0];
#pragma unroll
    for (int i = 1; i < KEYS / 4; ++i) most = larger(most, row[i / 2 * 4 + i % 2]);
    most = larger(most, __shfl_xor_sync(ALL_LANES, most, 1));
    return larger(most, __shfl_xor_sync(ALL_LANES, most, 2));
  }

  template <bool AreLogits> __device__ void softmax(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) {
      const int s = i / 2, r = i % 2;
      const float* row = scores[s] + 2 * r;
      const float best = largest<AreLogits>(row), unit = row_scale[s][r] * key_scale[0];
      constexpr float TOP = TOP_WEIGHT_LOG - 24;  // in BYTE_STEPs
      const float slope = fminf(unit, LARGEST_SLOPE), offset = fmaf(-best, slope, TOP);
      u32 total = __float_as_uint(BIAS);
#pragma unroll
      for (int slot = 0; slot < KEYS / 16; ++slot) {
        const auto weight = [&](int i) {
          const float score = row[8 * slot + i];
          return fast_exp2(AreLogits ? score - best + TOP : fmaf(score, slope, offset));
        };
        weights[s][2 * slot + r] = pack_bytes(weight(0), weight(1), weight(4), weight(5));
        total = __dp4a(weights[s][2 * slot + r], 0x01010101u, total);
      }
      // Bytes hide a NaN, so it travels from here to the sums by way of `rescale`.
      float &row_max = strips[s].row_max[r], &row_sum = strips[s].row_sum[r];
      const float tile_max = AreLogits ? best : __fmul_rn(best - BIAS, unit);
      const float new_max = fmaxf(row_max, tile_max);
      const float new_depth = max_or_nan(tile_max - new_max, LEAST_DEPTH);
      rescale[s][r] = fast_exp2(row_max - new_max + (depth[s][r] - new_depth));
      row_max = new_max, depth[s][r] = new_depth;
      row_sum = fmaf(row_sum, rescale[s][r], __int_as_float(total) - BIAS);
      bias[s][r] = fmaf(bias[s][r], rescale[s][r], BIAS);
    }
  }

  __device__ void gemm_pv(int stage, const Weights& weights, int step) {
    const u32 first = values(stage) + threadIdx.x % 32 / 8 * 16 * DIM + threadIdx.x % 8 * 16;
#pragma unroll
    for (int n = 0; n < DIM / 8; ++n) {
      u32 b[4];
      ldmatrix(b, first + 128 * n);
#pragma unroll
      for (int s = 0; s < STRIPS; ++s) {
        float sums[4] = {BIAS, BIAS, BIAS, BIAS};
        mma_8bit<false>(sums, weights[s], b);
        mma_8bit<false>(sums, weights[s] + 4, b + 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& acc = strips[s].acc_o[4 * n + i];
          acc = fmaf(acc, rescale[s][i / 2], sums[i]);
        }
      }
    }
    bool is_due = step % BIASED_STEPS == BIASED_STEPS - 1;
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) {
      is_due |= bias[i / 2][i % 2] > MOST_BIAS * strips[i / 2].row_sum[i % 2];
    }
    if (__any_sync(ALL_LANES, is_due)) {
#pragma unroll
      for (int s = 0; s < STRIPS; ++s) remove_bias(s);
    }
  }

  __device__ float logit_base(int strip, int r) const {
    return strips[strip].row_max[r] + depth[strip][r] - TOP_WEIGHT_LOG + centre_logit[strip][r];
  }

  __device__ void normalise(int strip, const PerRow& inverse) {
    remove_bias(strip);
    dequantise_rows(strips[strip].acc_o, head.statistics, inverse);
  }
};

}  // namespace mma
