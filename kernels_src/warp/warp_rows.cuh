// Moves a warp's 16 rows between global memory and matmul fragments, 16 bytes to a lane.
//
// Fragment 2j + r holds columns 8j + 2(l % 4) and the next, of row l / 4 + 8r, in lane l.
#pragma once

#include "warp_basics.cuh"

namespace warpwide {

// A tensor with strides for batch, head and token.
template <class Element> struct Strided {
  Element* base;
  i64 batch, head, token;

  template <class Work> __device__ Element* of(const Work& work) const {
    return base + work.batch * batch + work.head * head;
  }
};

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

// `tokens` are this thread's two rows. A negative one reads as zeros, and is not written. The same
// goes for the columns from `width` on, which is a multiple of 8.
template <class Element, int N>
__device__ inline void load_rows(u32 (&fragments)[N], const Element* base, long long stride,
                                 const int (&tokens)[2], int width = 4 * N) {
  uint4 chunks[N / 4];
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    const uint4* row = reinterpret_cast<const uint4*>(base + tokens[i % 2] * stride);
    const int chunk = i / 2 * 4 + threadIdx.x % 4;
    chunks[i] = tokens[i % 2] < 0 || 8 * chunk >= width ? uint4{} : __ldcs(row + chunk);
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
                                  const int (&tokens)[2], int width = 4 * N) {
#pragma unroll
  for (int i = 0; i < N / 4; ++i) {
    u32 words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) words[j] = fragments[i / 2 * 8 + 2 * j + i % 2];
    transpose_in_quad(words);
    uint4* row = reinterpret_cast<uint4*>(base + tokens[i % 2] * stride);
    const int chunk = i / 2 * 4 + threadIdx.x % 4;
    if (tokens[i % 2] >= 0 && 8 * chunk < width) {
      __stcs(row + chunk, uint4{words[0], words[1], words[2], words[3]});
    }
  }
}

}  // namespace warpwide
