// Hopper's asynchronous copies and the barriers that order them.
#pragma once

#include "warp_basics.cuh"

namespace hopper {

using namespace warpwide;

constexpr int GROUP_THREADS = 128;

// True in one lane. Behind this test, the compiler issues a copy with no loop over the lanes.
__device__ inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; selp.u32 %0, 1, 0, chosen; }"
               : "=r"(elected));
  return elected;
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

__device__ inline void prefetch_map(const jitkern::TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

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

// The reverse of `ldmatrix`.
__device__ inline void stmatrix(u32 to, const u32* fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
               : "memory");
}

}  // namespace hopper
