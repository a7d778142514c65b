// Warpgroup matrix products on 64 rows, with bf16 or fp16 operands and fp32 results.
//
// Warp i of the group holds rows 16i to 16i + 15. Of each 8 columns j, lane l holds columns
// 2(l % 4) and the next: in d[4j] and d[4j + 1] for row l / 4, and in the next two for 8 rows down.
#pragma once

#include "hopper_async.cuh"

struct __nv_bfloat16;

namespace hopper {

template <class Element> constexpr bool is_bf16 = false;
template <> constexpr bool is_bf16<__nv_bfloat16> = true;

template <class Element> __device__ inline u32 pack(float low, float high) {
  u32 pair;
  if constexpr (is_bf16<Element>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Describes swizzled rows in shared memory, whose groups of 8 lie 1024 bytes apart.
struct Operand {
  u32 low;

  __device__ static Operand at(u32 address) { return {(address & 0x3FFFF) >> 4 | 64 << 16}; }
  __device__ Operand plus(u32 bytes) const { return {low + (bytes >> 4)}; }
  __device__ u64 bits() const { return u64(1u << 30 | 64) << 32 | low; }
};

// Keeps the compiler from moving reads or writes of these registers across a product's ends.
template <int N> __device__ inline void pin(float (&d)[N]) {
#pragma unroll
  for (float& x : d) asm volatile("" : "+f"(x)::"memory");
}

template <int N> __device__ inline void pin(u32 (&a)[N]) {
#pragma unroll
  for (u32& x : a) asm volatile("" : "+r"(x)::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define SLOTS_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_52 SLOTS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51"
#define BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_32 BIND_16(0), BIND_16(16)
#define BIND_52 BIND_32, BIND_16(32), BIND_4(48)
#define WGMMA(columns, ...)                                                                     \
  if constexpr (is_bf16<Element>) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 " __VA_ARGS__);   \
  }

// d = a b^T, or d += a b^T, over 16 elements of each row of a and b.
template <class Element, bool Add, int N>
__device__ inline void multiply_transposed(float (&d)[N], Operand a, Operand b) {
  static_assert(N == 32 || N == 52, "only 64 and 104 columns are written out");
  if constexpr (N == 32) {
    WGMMA(64, "{" SLOTS_32 "}, %32, %33, %34, 1, 1, 0, 0;"
          : BIND_32 : "l"(a.bits()), "l"(b.bits()), "n"(int(Add)))
  } else {
    WGMMA(104, "{" SLOTS_52 "}, %52, %53, %54, 1, 1, 0, 0;"
          : BIND_52 : "l"(a.bits()), "l"(b.bits()), "n"(int(Add)))
  }
}

// d += a b, for a 16-column fragment a in registers and 16 rows of b.
template <class Element> __device__ inline void multiply(float* d, const u32* a, Operand b) {
  WGMMA(64, "{" SLOTS_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
        : BIND_32 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()))
}

#undef SLOTS_32
#undef SLOTS_52
#undef BIND_4
#undef BIND_16
#undef BIND_32
#undef BIND_52
#undef WGMMA

}  // namespace hopper
