// Moves a warp's 16 rows between global memory and wgmma's fragments, 16 bytes to a lane.
//
// Fragment 2j + r holds columns 8j + 2(l % 4) and the next, of row l / 4 + 8r, in lane l.
#pragma once

#include "hopper_async.cuh"

namespace hopper {

// Word i of a quad's lane j becomes word j of its lane i.
__device__ inline void transpose_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 got = __shfl_xor_sync(ALL_LANES, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

// `tokens` are this thread's two rows. A negative one reads as zeros, and is not written.
template <class Element, int N>
__device__ inline void load_rows(u32 (&fragments)[N], const Element* base, long long stride,
                                 const int (&tokens)[2]) {
  uint4 chunks[N / 4];
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const uint4* row = reinterpret_cast<const uint4*>(base + tokens[i % 2] * stride);
    chunks[i] = tokens[i % 2] < 0 ? uint4{} : __ldcs(row + i / 2 * 4 + threadIdx.x % 4);
  }
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    u32 words[4] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
    transpose_in_quad(words);
#pragma unroll
    for (int j = 0; j < 4; ++j) fragments[i / 2 * 8 + 2 * j + i % 2] = words[j];
  }
}

template <class Element, int N>
__device__ inline void store_rows(const u32 (&fragments)[N], Element* base, long long stride,
                                  const int (&tokens)[2]) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) words[j] = fragments[i / 2 * 8 + 2 * j + i % 2];
    transpose_in_quad(words);
    uint4* row = reinterpret_cast<uint4*>(base + tokens[i % 2] * stride);
    if (tokens[i % 2] >= 0) {
      __stcs(row + i / 2 * 4 + threadIdx.x % 4, uint4{words[0], words[1], words[2], words[3]});
    }
  }
}

// A split's fp32 accumulator, set aside as it lies in registers. `place` is this thread's first.
template <int N> __device__ inline void load_partial(float (&acc)[N], const float4* place) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 four = __ldcs(place + i / 4 * GROUP_THREADS);
    acc[i] = four.x, acc[i + 1] = four.y, acc[i + 2] = four.z, acc[i + 3] = four.w;
  }
}

template <int N> __device__ inline void store_partial(const float (&acc)[N], float4* place) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    __stcs(place + i / 4 * GROUP_THREADS, float4{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
  }
}

}  // namespace hopper
