// A warp's matrix products on 16 rows and 8 columns, and the copies that feed them.
//
// Results lie as warp_softmax.cuh says. Both operands run along 32 bytes of the inner dimension. Of
// each 16 bytes, lane l holds four, from 4(l % 4) on: of row l / 4 in a[0] and a[2], of 8 rows down
// in a[1] and a[3], and of column l / 4 in b[0] and b[1].
#pragma once

#include "warp_basics.cuh"

namespace mma {

using namespace warpwide;

// Unless `is_real`, it writes zeros and reads nothing.
__device__ inline void cp_async_or_zero(u32 to, const void* from, bool is_real) {
  asm volatile(
      "{ .reg .pred ignored; setp.eq.u32 ignored, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, ignored; }" ::"r"(to),
      "l"(from), "r"(u32(is_real))
      : "memory");
}

// Unlike `fmaxf`, it keeps a NaN.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// As `ldmatrix`, with each of the four 8x8 parts transposed.
__device__ inline void ldmatrix_trans(u32* fragment, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(from)
               : "memory");
}

#define MMA(shape_and_types, d, kind)                                    \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d += a b
template <class Element> __device__ inline void mma_16bit(float* d, const u32* a, const u32* b) {
  if constexpr (is_bf16<Element>) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32", d, "+f");
  } else {
    MMA("m16n8k16.row.col.f32.f16.f16.f32", d, "+f");
  }
}

// The same for bytes, of which b's are signed. The product is added to the bits of d.
template <bool IsSigned> __device__ inline void mma_8bit(float* d, const u32* a, const u32* b) {
  u32 bits[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(d[i]);
  if constexpr (IsSigned) {
    MMA("m16n8k32.row.col.s32.s8.s8.s32", bits, "+r");
  } else {
    MMA("m16n8k32.row.col.s32.u8.s8.s32", bits, "+r");
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = __int_as_float(bits[i]);
}

#undef MMA

}  // namespace mma
