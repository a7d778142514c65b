// A thread block's attention for QUERIES rows, with mma.sync and an online softmax.
//
// A `Format` loads, multiplies and weighs keys and values. A walk is a function from a step to its
// KV tile, which is two halves of consecutive keys. A plain tile says only where they are. A masked
// one also says which keys are real, and what becomes of their logits. A thread block makes one
// walk of each kind, so that the plain tiles pay nothing for masks.
//
// A warp takes its queries in strips of 16. With two strips, each key and value that it reads from
// shared memory serves two products, and the reading no longer takes longer than the multiplying.
#pragma once

#include "mma_instructions_sm80.cuh"
#include "warp_8bit.cuh"
#include "warp_rows.cuh"

namespace mma {

constexpr int HALF = KEYS / 2, STRIPS = 2 * QUERIES / JITKERN_THREADS;

using Strip = Softmax<DIM>;
using PerRow = Strip::PerRow;
using Scores = float[STRIPS][KEYS / 2];

// On a multiprocessor. A thread with 128 sums needs all 255 registers, and one with fewer 168.
constexpr int MIN_BLOCKS = (STRIPS * DIM > 128 ? 256 : 384) / JITKERN_THREADS;

template <int Bits> struct Format;

// A thread block's rows. A head's last come first, since causal attention takes longest on those.
struct Work {
  u32 sequence, batch, head;
  int first_row;

  __device__ Work(u32 rows, u32 heads) {
    const u32 blocks = (rows + QUERIES - 1) / QUERIES;
    sequence = blockIdx.x / blocks, batch = sequence / heads, head = sequence % heads;
    first_row = (blocks - 1 - blockIdx.x % blocks) * QUERIES;
  }

  // A thread holds parts of two rows of each strip.
  __device__ int row(int strip, int r) const {
    return first_row + (threadIdx.x / 32 * STRIPS + strip) * 16 + threadIdx.x % 32 / 4 + 8 * r;
  }
};

// The keys and values that those rows see. Only 16 bits use the strides, and only 8 the scales.
struct Head {
  const char *k, *v;
  u32 k_token, v_token;  // in bytes
  int size;
  const float *key_scales, *statistics;

  __device__ Head(const Work& work, u32 heads, u32 key_heads, int size, Strided<const void> keys,
                  Strided<const void> values, const float* all_scales, const float* all_statistics)
      : k_token(2 * keys.token), v_token(2 * values.token), size(size) {
    const u32 head = work.head / (heads / key_heads);
    const auto offset = [&](Strided<const void> x) { return work.batch * x.batch + head * x.head; };
    k = static_cast<const char*>(keys.base) + offset(keys) * (BITS / 8);
    v = static_cast<const char*>(values.base) + offset(values) * (BITS / 8);
    key_scales = all_scales + u64(offset(keys)) / DIM;
    statistics = all_statistics + u64(work.batch * key_heads + head) * STATISTICS * DIM;
  }
};

struct PlainTile {
  static constexpr bool IS_MASKED = false;
  u32 key;

  __device__ u32 first(int half) const { return key + half * HALF; }
  __device__ bool is_real(int, int) const { return true; }
};

// Queries as operands, `Steps` to a strip. Registers have room for `Held` of those, and a thread
// sets the others aside in shared memory.
template <int Steps, int Held> struct QueryOperands {
  static constexpr int BYTES = QUERIES * Steps * 32;
  u32 memory;
  uint4 held[STRIPS][Steps];

  __device__ u32 place(int strip, int step) const {
    return memory + 16 * threadIdx.x + (strip * Steps + step) * 16 * JITKERN_THREADS;
  }

  __device__ void store(int strip, const u32 (&q)[4 * Steps]) {
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      held[strip][step] = {q[4 * step], q[4 * step + 1], q[4 * step + 2], q[4 * step + 3]};
      if (step >= Held) store_shared(place(strip, step), held[strip][step]);
    }
  }

  __device__ void load(int step, u32 (&a)[STRIPS][4]) const {
#pragma unroll
    for (int s = 0; s < STRIPS; ++s) {
      const uint4 words = step < Held ? held[s][step] : load_shared(place(s, step));
      a[s][0] = words.x, a[s][1] = words.y, a[s][2] = words.z, a[s][3] = words.w;
    }
  }
};

// A KV tile lands in one of two stages while the one before it is used.
template <class Format, class Walk>
__device__ inline void mainloop(Format& format, const Work& work, int steps, Walk walk) {
  if (steps <= 0) return;
  // Loading the last tile twice costs less than a branch in each step.
  const auto tile_at = [&](int step) { return walk(min(step, steps - 1)); };
  auto tile = tile_at(0), next = tile_at(1);
  static_assert(Format::SHARED_BYTES <= JITKERN_SHARED_BYTES);
  constexpr bool IS_MASKED = decltype(tile)::IS_MASKED;
  format.copy_tile(0, tile);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const auto upcoming = tile_at(step + 2);
    const int stage = step & 1;
    cp_async_wait();
    __syncthreads();
    format.copy_tile(stage ^ 1, next);
    Scores scores;
    format.gemm_qk(stage, tile, scores);
    if constexpr (IS_MASKED) {
#pragma unroll
      for (int i = 0; i < STRIPS * KEYS / 2; ++i) {
        const int strip = i % STRIPS, score = i / STRIPS, half = score / (KEYS / 4);
        const int r = Strip::row_of(score), key = Format::key_of(score % (KEYS / 4));
        const float logit = format.to_logit(scores[strip][score], strip, r, half);
        scores[strip][score] = tile.mask(logit, work.row(strip, r), half, key);
      }
    }
    typename Format::Weights weights;
    format.template softmax<IS_MASKED>(scores, weights);
    format.gemm_pv(stage, weights, step);
    tile = next, next = upcoming;
  }
  cp_async_wait();
  __syncthreads();
}

// Divides a strip's sums by their weights, and writes its log-sum-exps if a head has `lse_rows`.
// Returns those in base 2.
template <class Format>
__device__ inline float2 finish(Format& format, const Work& work, int strip, bool has_keys,
                                float* lse, int lse_rows, float lse_factor = 0.69314718f) {
  PerRow inverse, log_sum;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    // Logits below the softmax's range must not pass for a row with no keys.
    const bool is_below = has_keys && format.strips[strip].row_max[r] == Strip::NO_MAX;
    const float total = format.strips[strip].quad_sum(r) + (is_below ? __int_as_float(~0u) : 0);
    inverse[r] = total == 0 ? 0 : __fdividef(1, total);
    log_sum[r] = format.logit_base(strip, r) + __log2f(total);
    if (work.row(strip, r) < lse_rows && threadIdx.x % 4 == 0) {
      lse[i64(work.sequence) * lse_rows + work.row(strip, r)] = log_sum[r] * lse_factor;
    }
  }
  format.normalise(strip, inverse);
  return {log_sum[0], log_sum[1]};
}

}  // namespace mma
