// Warpgroup matrix products on 64 rows, with 16-bit or 8-bit operands and 32-bit results.
//
// Warp i of the group holds rows 16i to 16i + 15. Of each 8 columns j, lane l holds columns
// 2(l % 4) and the next: in d[4j] and d[4j + 1] for row l / 4, and in the next two for 8 rows down.
#pragma once

#include "hopper_async.cuh"

namespace hopper {

// The first value goes to the lowest byte.
__device__ inline u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// Describes swizzled rows of 128 or 64 bytes in shared memory. Where a product's columns run along
// the rows, each further row's worth of them lies `panel_bytes` on.
template <u32 RowBytes> struct SwizzledDescriptor {
  u32 low;

  __device__ static SwizzledDescriptor at(u32 address, u32 panel_bytes = 1024) {
    return {(address & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16};
  }
  __device__ SwizzledDescriptor plus(u32 bytes) const { return {low + (bytes >> 4)}; }
  __device__ u64 bits() const { return u64(128 / RowBytes << 30 | 8 * RowBytes >> 4) << 32 | low; }
};

using Descriptor = SwizzledDescriptor<ROW_BYTES>;

// Describes rows with no swizzle, in cores of 8 rows by 16 bytes. The next core along the rows lies
// `Along` bytes on, and that of the next 8 rows `Down` bytes on.
template <u32 Along, u32 Down> struct CoreDescriptor {
  u32 low;

  __device__ static CoreDescriptor at(u32 address) { return {Descriptor::at(address, Along).low}; }
  __device__ u64 bits(int along, int down) const {
    return u64(Down >> 4) << 32 | low + (along * Along + down * Down >> 4);
  }
};

// Before a product that overwrites these registers, so that they are free until then.
template <int N> __device__ inline void forget(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "=f"(d[i]));
}

template <int N> __device__ inline void forget(u32 (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "=r"(d[i]));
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

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `Pending` commits.
template <int Pending = 0> __device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#define SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SLOTS_32 SLOTS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_48 SLOTS_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_52 SLOTS_48 ", %48, %49, %50, %51"
#define SLOTS_56 SLOTS_52 ", %52, %53, %54, %55"
#define SLOTS_64 SLOTS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SLOTS_80 SLOTS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SLOTS_128 SLOTS_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND(i) "+f"(d[i])
#define BIND_4(i) BIND(i), BIND(i + 1), BIND(i + 2), BIND(i + 3)
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_32 BIND_16(0), BIND_16(16)
#define BIND_52 BIND_32, BIND_16(32), BIND_4(48)
#define BIND_56 BIND_52, BIND_4(52)
#define BIND_64 BIND_32, BIND_16(32), BIND_16(48)
#define BIND_128 BIND_64, BIND_16(64), BIND_16(80), BIND_16(96), BIND_16(112)
#define WGMMA(columns, ...)                                                                     \
  if constexpr (is_bf16<Element>) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 " __VA_ARGS__);   \
  }

// d = a b^T, or d += a b^T, over 16 elements of each row of a and b.
template <class Element, bool Add, int N>
__device__ inline void wgmma_ss(float (&d)[N], Descriptor a, Descriptor b) {
#define OPERANDS "l"(a.bits()), "l"(b.bits()), "n"(int(Add))
  if constexpr (N == 32) {
    WGMMA(64, "{" SLOTS_32 "}, %32, %33, %34, 1, 1, 0, 0;" : BIND_32 : OPERANDS)
  } else if constexpr (N == 52) {
    WGMMA(104, "{" SLOTS_52 "}, %52, %53, %54, 1, 1, 0, 0;" : BIND_52 : OPERANDS)
  } else {
    static_assert(N == 64, "only 64, 104 and 128 columns are written out");
    WGMMA(128, "{" SLOTS_64 "}, %64, %65, %66, 1, 1, 0, 0;" : BIND_64 : OPERANDS)
  }
#undef OPERANDS
}

// The same for a 16-column fragment a in registers: with 16 rows of b, or with b^T.
template <class Element, int Columns = 64, bool Transposed = false, bool Add = true, u32 RowBytes>
__device__ inline void wgmma_rs(float* d, const u32* a, SwizzledDescriptor<RowBytes> b) {
#define OPERANDS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"(int(Add)), "n"(int(!Transposed))
  if constexpr (Columns == 32) {
    WGMMA(32, "{" SLOTS_16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;" : BIND_16(0) : OPERANDS)
  } else if constexpr (Columns == 64) {
    WGMMA(64, "{" SLOTS_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;" : BIND_32 : OPERANDS)
  } else if constexpr (Columns == 96) {
    WGMMA(96, "{" SLOTS_48 "}, {%48, %49, %50, %51}, %52, %53, 1, 1, %54;"
          : BIND_32, BIND_16(32) : OPERANDS)
  } else if constexpr (Columns == 112) {
    WGMMA(112, "{" SLOTS_56 "}, {%56, %57, %58, %59}, %60, %61, 1, 1, %62;" : BIND_56 : OPERANDS)
  } else if constexpr (Columns == 128) {
    WGMMA(128, "{" SLOTS_64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;" : BIND_64 : OPERANDS)
  } else if constexpr (Columns == 160) {
    WGMMA(160, "{" SLOTS_80 "}, {%80, %81, %82, %83}, %84, %85, 1, 1, %86;"
          : BIND_64, BIND_16(64) : OPERANDS)
  } else {
    static_assert(Columns == 256, "this many columns are not written out");
    WGMMA(256, "{" SLOTS_128 "}, {%128, %129, %130, %131}, %132, %133, 1, 1, %134;"
          : BIND_128 : OPERANDS)
  }
#undef OPERANDS
}

// d += a b^T over 8 floats of each row, whose last 13 bits are ignored. `ldmatrix` lays a out.
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define TF32(columns, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k8.f32.tf32.tf32 " __VA_ARGS__)
template <int Columns> __device__ inline void wgmma_tf32(float* d, const u32* a, u64 b) {
  if constexpr (Columns == 32) {
    TF32(32, "{" SLOTS_16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1;" : BIND_16(0) : OPERANDS);
  } else if constexpr (Columns == 96) {
    TF32(96, "{" SLOTS_48 "}, {%48, %49, %50, %51}, %52, 1, 1, 1;"
         : BIND_32, BIND_16(32) : OPERANDS);
  } else if constexpr (Columns == 128) {
    TF32(128, "{" SLOTS_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1;" : BIND_64 : OPERANDS);
  } else {
    static_assert(Columns == 160, "only 32, 96, 128 and 160 columns are written out");
    TF32(160, "{" SLOTS_80 "}, {%80, %81, %82, %83}, %84, 1, 1, 1;"
         : BIND_64, BIND_16(64) : OPERANDS);
  }
}

#undef TF32
#undef OPERANDS

// d = a b^T, or d += a b^T, over 32 bytes of each row. Lane l holds bytes 4(l % 4) to 4(l % 4) + 3
// of each 16 of a: in a[0] and a[2] for row l / 4, and in a[1] and a[3] for 8 rows down.
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Add))
#define E4M3(columns, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3 " __VA_ARGS__)
template <int Columns, bool Add> __device__ inline void wgmma_e4m3(float* d, const u32* a, u64 b) {
  if constexpr (Columns == 64) {
    E4M3(64, "{" SLOTS_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1;" : BIND_32 : OPERANDS);
  } else if constexpr (Columns == 72) {
    E4M3(72, "{" SLOTS_32 ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, %41, 1, 1;"
         : BIND_32, BIND_4(32) : OPERANDS);
  } else {
    static_assert(Columns == 136, "only 64, 72 and 136 columns are written out");
    E4M3(136, "{" SLOTS_64 ", %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, %73, 1, 1;"
         : BIND_64, BIND_4(64) : OPERANDS);
  }
}

#undef E4M3
#undef BIND
#define BIND(i) "+r"(d[i])
// The same with a in shared memory.
template <bool Add> __device__ inline void wgmma_int8(u32 (&d)[64], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 "
               "{" SLOTS_64 "}, %64, %65, %66;" : BIND_64 : "l"(a), "l"(b), "n"(int(Add)));
}

#undef OPERANDS
#undef SLOTS_16
#undef SLOTS_32
#undef SLOTS_48
#undef SLOTS_52
#undef SLOTS_56
#undef SLOTS_64
#undef SLOTS_80
#undef SLOTS_128
#undef BIND
#undef BIND_4
#undef BIND_16
#undef BIND_32
#undef BIND_52
#undef BIND_56
#undef BIND_64
#undef BIND_128
#undef WGMMA

}  // namespace hopper
