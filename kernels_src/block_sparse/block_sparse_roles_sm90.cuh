// The roles in a persistent block. A scheduler warp makes up KV tiles of KEYS real keys
// (block_sparse_kv_tiles_sm90.cuh). One producer warp loads their keys and one their values, each
// into a ring of its own. Two consumer warpgroups, with 64 queries each, read them.
#pragma once

#include "block_sparse_kv_tiles_sm90.cuh"
#include "warp_softmax.cuh"

namespace block_sparse {

// A step as a consumer sees it.
struct KvTile {
  Queue queue;
  Turn turn;
  u32 keys, values;

  __device__ const Step& step() const { return queue[turn.position()]; }
  __device__ bool masked() const { return turn.is(Turn::MASKED); }
  __device__ bool has_keys() const { return step().pieces[0].row > -SHORT; }

  __device__ u32 wait_keys() const {
    queue.wait(turn.position(), Step::KEYS_LANDED);
    return keys;
  }

  __device__ u32 wait_values() const {
    queue.wait(turn.position(), Step::VALUES_LANDED);
    return values;
  }

  // Sets the columns of the rows that lie outside their blocks, as Cut::FROM_LAST_ROW leaves them.
  __device__ void fill_overhangs(float (&columns)[KEYS / 2], float value) const {
    if (!masked()) return;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int row = step().pieces[slot].row + 2 * int(threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row + i / 4 * 8 + i % 2 < 0) columns[8 * slot + i] = value;
      }
    }
  }

  // In 8 bits, where a lane's keys come in runs of 4, padding is told by its scale.
  template <int Run> __device__ void mask(float (&scores)[KEYS / 2], float (&)[2]) const {
    if constexpr (Run == 2) fill_overhangs(scores, minus_infinity());
  }

  __device__ int empty_sign(int slot) const { return masked() ? step().pieces[slot].row : 0; }
};

// Each thread of a group holds parts of two rows.
__device__ inline int row_in_slice(int which) {
  return threadIdx.x / 32 % 4 * 16 + fresh_lane() / 4 + 8 * which;
}

// A consumer's end of the queue.
template <class Format> struct QueueReader {
  Queue queue;
  Rings<Format> rings;
  int group;
  u32 turns_taken = 0;

  // A group that has a step to itself arrives for both.
  __device__ void arrive(Turn turn, int event) const {
    queue.barrier(turn.position(), event).arrive_for_warp(turn.is(Turn::SHARED) ? 1 : CONSUMERS);
  }

  // Through a reduction, so that all that follows from a turn lies in uniform registers.
  __device__ Turn take_turn() {
    queue.wait(turns_taken, Step::TURN_GIVEN + group);
    return {__reduce_or_sync(ALL_LANES, queue[turns_taken++].turns[group].bits)};
  }

  __device__ KvTile kv(Turn turn) const {
    const u32 keys = rings.keys[turn.key_buffer()], values = rings.values[turn.value_buffer()];
    return {queue, turn, keys, values};
  }
};

// `consume` takes a `QueueReader`. The consumers get the registers that the other warps give up.
template <int ConsumerRegisters, class Format, class Consume>
__device__ inline void specialise_warps(char* memory, const Problem& p, const Format& format,
                                        Consume consume) {
  const Rings<Format> rings{{u32(__cvta_generic_to_shared(memory))}};
  const Queue queue{reinterpret_cast<Step*>(memory + rings.QUEUE_AT)};
  queue.init();
  if (threadIdx.x == 0) atomicAdd(p.counters + BLOCKS_STARTED, 1);
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == CONSUMERS) {
    shrink_registers<504 - CONSUMERS * ConsumerRegisters>();
    if (warp % 4 == 0) {
      SchedulerWarp<Format>(p, queue).schedule_all();
    } else if (warp % 4 == 1 && elect_one()) {
      load_kv_tiles(queue, rings.keys, Format::KEYS_LOADED, Step::KEYS_LANDED, Step::KEYS_USED,
                    [&](const Copy& copy) { format.load_keys(copy); });
    } else if (warp % 4 == 2 && elect_one()) {
      load_kv_tiles(queue, rings.values, Format::VALUES_LOADED, Step::VALUES_LANDED,
                    Step::VALUES_USED, [&](const Copy& copy) { format.load_values(copy); });
    }
  } else {
    grow_registers<ConsumerRegisters>();
    consume(QueueReader<Format>{queue, rings, warp / 4});
  }
}

}  // namespace block_sparse
