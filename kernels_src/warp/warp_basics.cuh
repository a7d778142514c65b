// What a warp does alike on every arch from sm_80 on. Shared memory goes by 32-bit address.
#pragma once

struct __nv_bfloat16;

namespace warpwide {

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = ~0u;

// Operand tiles are rows of 64 16-bit elements, in the 128-byte swizzle. A head of 32 has rows
// of 64 bytes, in the 64-byte one.
constexpr int ROW_ELEMENTS = 64;
constexpr int ROW_BYTES = 128;

// The offset of a row's 16-byte chunk, from a base that is a multiple of 1024.
template <int RowBytes = ROW_BYTES> __device__ inline u32 swizzled(int row, int chunk) {
  return row * RowBytes + ((chunk ^ row >> (RowBytes == 64)) & (RowBytes / 16 - 1)) * 16;
}

// Through a shuffle, so that the compiler knows it is the same in every lane.
__device__ inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Read anew at each call, so that what derives from it holds no register across a main loop.
__device__ inline u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

__device__ inline void cp_async_16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void cp_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline uint4 load_shared(u32 from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

__device__ inline float2 load_shared_pair(u32 from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from) : "memory");
  return v;
}

__device__ inline void store_shared(u32 to, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

__device__ inline void store_shared(u32 to, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ inline void zero_16_bytes(u32 at) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(at), "r"(0) : "memory");
}

// A warp loads a 16x16 fragment. Lane l gives the address of row l % 16, chunk l / 16.
__device__ inline void ldmatrix(u32* fragment, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(from)
               : "memory");
}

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

template <class Element> __device__ inline float2 unpack(u32 pair) {
  if constexpr (is_bf16<Element>) {
    return {__int_as_float(pair << 16), __int_as_float(pair & 0xFFFF0000)};
  } else {
    float2 both;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(both.x), "=f"(both.y)
        : "r"(pair));
    return both;
  }
}

// Two counts of BYTE_STEP, fp16's least value, up to 255. A negative count gives 0.
constexpr float BYTE_STEP = 0x1p-24f;

__device__ inline u32 pack_counts(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four such counts as bytes, with the first in the lowest.
__device__ inline u32 join_counts(u32 low, u32 high) { return __byte_perm(low, high, 0x6420); }

__device__ inline u32 pack_bytes(float a, float b, float c, float d) {
  return join_counts(pack_counts(a, b), pack_counts(c, d));
}

// Keeps the compiler from moving reads or writes of these registers across a product's ends.
template <int N> __device__ inline void fence_operand(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int N> __device__ inline void fence_operand(u32 (&a)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

template <class Element, int N>
__device__ inline void pack_all(const float (&wide)[2 * N], u32 (&pairs)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pairs[i] = pack<Element>(wide[2 * i], wide[2 * i + 1]);
  fence_operand(pairs);
}

}  // namespace warpwide
