// Hopper's asynchronous copies and the barriers that order them. Shared memory goes by 32-bit
// address throughout.
#pragma once

namespace hopper {

using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = ~0u;
constexpr int GROUP_THREADS = 128;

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

// True in one lane. Behind this test, the compiler issues a copy with no loop over the lanes.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; selp.u32 %0, 1, 0, chosen; }"
               : "=r"(elected));
  return elected;
}

// Read anew at each call, so that what derives from it holds no register across a main loop.
__device__ inline u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

__device__ inline void sync_group(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(GROUP_THREADS) : "memory");
}

__device__ inline bool any_in_group(int group, bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred vote; setp.ne.u32 vote, %1, 0;\n"
      "bar.red.or.pred vote, %2, %3, vote; selp.u32 %0, 1, 0, vote; }"
      : "=r"(any)
      : "r"(u32(vote)), "r"(group + 1), "n"(GROUP_THREADS)
      : "memory");
  return __any_sync(ALL_LANES, any);  // so that the compiler knows it is the same in every lane
}

// A counter in global memory, through which one block's writes reach another.
__device__ inline void count_for_warp(u32* count, u32 added) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred chosen;\n"
      "elect.sync _|chosen, 0xFFFFFFFF;\n"
      "@chosen red.release.gpu.global.add.u32 [%0], %1; }" ::"l"(count),
      "r"(added)
      : "memory");
}

__device__ inline void wait_for_count(const u32* count, u32 wanted) {
  asm volatile(
      "{ .reg .pred early; .reg .u32 seen;\n"
      "again: ld.acquire.gpu.global.u32 seen, [%0]; setp.ne.u32 early, seen, %1;\n"
      "@early bra again; }" ::"l"(count),
      "r"(wanted)
      : "memory");
}

template <int Registers> __device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers> __device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Between ordinary writes to shared memory and its use by wgmma or TMA.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  u32 address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive_for_warp(u32 count = 1) const {
    asm volatile(
        "{ .reg .pred chosen;\n"
        "elect.sync _|chosen, 0xFFFFFFFF;\n"
        "@chosen mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(address),
        "r"(count)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `cp_async_16` calls so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  __device__ void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Buffers that one side fills and the other empties, in turn. A position counts every buffer
// ever filled. A barrier shows only its parity, so a reader must wait at every position, even
// those that it has no use for.
template <int Stages> struct Ring {
  static constexpr int BARRIER_BYTES = 16 * Stages;
  u32 barriers;

  __device__ static u32 stage(u32 position) { return position % Stages; }
  __device__ static u32 parity(u32 position) { return position / Stages & 1; }
  __device__ Barrier full(u32 position) const { return {barriers + 16 * stage(position)}; }
  __device__ Barrier empty(u32 position) const { return {full(position).address + 8}; }

  __device__ void init(int filling_threads, int reading_warps) const {
    if (threadIdx.x < Stages) {
      full(threadIdx.x).init(filling_threads);
      empty(threadIdx.x).init(reading_warps);
    }
  }

  __device__ void wait_empty(u32 position) const { empty(position).wait(parity(position) ^ 1); }
  __device__ void wait_full(u32 position) const { full(position).wait(parity(position)); }

  __device__ void release(u32 position) const {
    empty(position).arrive_for_warp();
  }
};

// Coordinates come innermost first. What lies outside the tensor reads as zero.
__device__ inline void tma_load(u32 to, const jitkern::TensorMap& map, Barrier landed, int x0,
                                int x1, int x2, int x3, int x4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(landed.address), "r"(x0), "r"(x1), "r"(x2), "r"(x3), "r"(x4)
      : "memory");
}

__device__ inline void tma_load_bytes(u32 to, const void* from, int bytes, Barrier landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(landed.address)
      : "memory");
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

__device__ inline void zero_16_bytes(u32 at) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(at), "r"(0) : "memory");
}

// A warp loads or stores a 16x16 fragment. Lane l gives the address of row l % 16, chunk l / 16.
__device__ inline void ldmatrix(u32* fragment, u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(from)
               : "memory");
}

__device__ inline void stmatrix(u32 to, const u32* fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

}  // namespace hopper
