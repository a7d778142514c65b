// A warp's ends of 8-bit attention: queries go to INT8, and results come back from the values'
// units. `statistics` is a head's, as block_quantise.py makes them.
#pragma once

#include "warp_softmax.cuh"

namespace warpwide {

enum Statistic { KEY_CENTRE, KEY_FACTOR, VALUE_CENTRE, VALUE_SCALE, SAMPLED_SCALE, STATISTICS };

// Word 2i + r has channels 16i + 4(l % 4) and the next three, of row l / 4 + 8r, in lane l. A row
// whose token is negative reads as zeros, as do the channels from `width` on.
template <class Element, int N>
__device__ inline void load_fours(uint2 (&fours)[N], const Element* base, i64 stride,
                                  const int (&tokens)[2], int width = 8 * N) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint2* row = reinterpret_cast<const uint2*>(base + tokens[i % 2] * stride);
    const int four = i / 2 * 4 + threadIdx.x % 4;
    const bool is_real = tokens[i % 2] >= 0 && (width == 8 * N || 4 * four < width);
    fours[i] = is_real ? __ldcs(row + four) : uint2{};
  }
}

// Each query gets a `scale` of its own, from its dots to logits. `centre_logit` is what centring
// the keys took from each of its logits.
template <class Element, int N>
__device__ inline void quantise_queries(const uint2 (&fours)[N], const float* statistics,
                                        float logit_scale, u32 (&q)[N], float (&scale)[2],
                                        float (&centre_logit)[2]) {
  const auto four_of = [&](Statistic which, int i) {
    const float4* row = reinterpret_cast<const float4*>(statistics + which * 8 * N);
    return __ldg(row + 4 * i + threadIdx.x % 4);
  };
  float4 x[N];
  float peak[2] = {1e-30f, 1e-30f}, dot[2] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 low = unpack<Element>(fours[i].x), high = unpack<Element>(fours[i].y);
    const float4 c = four_of(KEY_CENTRE, i / 2), f = four_of(KEY_FACTOR, i / 2);
    dot[i % 2] += low.x * c.x + low.y * c.y + high.x * c.z + high.y * c.w;
    x[i] = {low.x * __fdividef(1, f.x), low.y * __fdividef(1, f.y), high.x * __fdividef(1, f.z),
            high.y * __fdividef(1, f.w)};
    peak[i % 2] = fmaxf(fmaxf(peak[i % 2], fmaxf(fabsf(x[i].x), fabsf(x[i].y))),
                        fmaxf(fabsf(x[i].z), fabsf(x[i].w)));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    peak[r] = max_in_quad(peak[r]), dot[r] = sum_in_quad(dot[r]);
    const float to_steps = __fdividef(127, peak[r]);
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, to_steps, 0x1.8p23f)); };
#pragma unroll
    for (int i = r; i < N; i += 2) {
      q[i] = __byte_perm(__byte_perm(rounded(x[i].x), rounded(x[i].y), 0x40),
                         __byte_perm(rounded(x[i].z), rounded(x[i].w), 0x40), 0x5410);
    }
    // Integers would hide a NaN in Q, so it travels in the scale.
    scale[r] = fmaxf(peak[r] * logit_scale * (1.f / 127), 1e-37f) + 0 * dot[r];
    centre_logit[r] = dot[r] * logit_scale;
  }
  fence_operand(q);
}

// `inverse` is that of each row's sum of weights, or 0 for a row with no keys.
template <int N>
__device__ inline void dequantise_rows(float (&acc_o)[N], const float* statistics,
                                       const float (&inverse)[2]) {
  const auto pair = [&](Statistic which, int i) {
    const float2* row = reinterpret_cast<const float2*>(statistics + which * 2 * N);
    return __ldg(row + i / 4 * 4 + threadIdx.x % 4);
  };
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const float2 step = pair(VALUE_SCALE, i), centre = pair(VALUE_CENTRE, i);
    const float share = inverse[i / 2 % 2];
    acc_o[i] = share == 0 ? 0 : fmaf(acc_o[i] * share, step.x, centre.x);
    acc_o[i + 1] = share == 0 ? 0 : fmaf(acc_o[i + 1] * share, step.y, centre.y);
  }
}

}  // namespace warpwide
