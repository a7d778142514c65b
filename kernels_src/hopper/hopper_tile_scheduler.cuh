// The tile scheduler of the persistent kernels whose work tiles are independent.
//
// A worker starts on the work tile of its own number, and draws the others from a counter. With a
// fixed share each, blocks that find no free multiprocessor would run theirs in a second wave.
// Which worker runs a work tile never changes its result.
#pragma once

#include "hopper_async.cuh"

namespace hopper {

struct TileScheduler {
  int* counter;  // zero at the launch; unused unless there are more work tiles than workers
  u32 work_tiles, workers;

  // The worker's next work tile, or a number from `work_tiles` up. Call it exactly once for each:
  // the last draw then wraps the counter to zero, ready for the stream's next launch.
  __device__ u32 fetch_next_work() const {
    u32* const drawn = reinterpret_cast<u32*>(counter);
    return work_tiles > workers ? workers + atomicInc(drawn, work_tiles - 1) : work_tiles;
  }
};

// Passes draws from a producer thread to the rest of its block. Nothing marks a slot as read, so a
// kernel's own ring must keep the producer fewer than `Slots` draws ahead of every consumer.
template <int Slots> struct WorkQueue {
  struct Slot {
    u64 barrier;
    u32 work;
  };
  static constexpr int BYTES = Slots * sizeof(Slot);

  char* memory;

  __device__ Slot& slot(u32 round) const { return reinterpret_cast<Slot*>(memory)[round % Slots]; }

  __device__ Barrier filled(u32 round) const {
    return {u32(__cvta_generic_to_shared(&slot(round).barrier))};
  }

  __device__ void init() const {
    if (threadIdx.x < Slots) filled(threadIdx.x).init(1);
  }

  // The work tile that follows the block's work tile number `round`.
  __device__ void put(u32 round, u32 work) const {
    slot(round).work = work;
    filled(round).arrive_expecting(0);
  }

  __device__ u32 get(u32 round) const {
    filled(round).wait(round / Slots & 1);
    return slot(round).work;
  }

  // Through a reduction, so that what follows from it lies in uniform registers.
  __device__ u32 get_for_warp(u32 round) const { return __reduce_or_sync(ALL_LANES, get(round)); }
};

}  // namespace hopper
