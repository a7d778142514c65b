// The roles in a persistent block. One warp plans slabs of KEYS real keys (block_sparse_plan.cuh),
// one loads their keys and one their values, each into a ring of its own. Two warpgroups, with 64
// queries each, read them.
#pragma once

#include "block_sparse_plan.cuh"

namespace block_sparse {

// A step as a group sees it.
struct Slab {
  Queue queue;
  Turn turn;
  u32 keys, values, extra;

  __device__ const Step& step() const { return queue[turn.position()]; }
  __device__ bool masked() const { return turn.is(Turn::MASKED); }
  __device__ bool has_keys() const { return step().pieces[0].row > -SHORT; }

  __device__ u32 landed_keys() const {
    queue.wait(turn.position(), Step::KEYS_LANDED);
    return keys;
  }

  __device__ u32 landed_values() const {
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
};

template <class Element> struct Strided {
  Element* base;
  i64 batch, head, token;

  __device__ Element* of(const Job& job) const {
    return base + job.batch * batch + job.head * head;
  }
};

// Each thread of a group holds parts of two rows.
__device__ inline int row_in_slice(int which) {
  return threadIdx.x / 32 % 4 * 16 + fresh_lane() / 4 + 8 * which;
}

// A group's end of the queue.
template <class Format> struct Reader {
  Queue queue;
  Rings<Format> rings;
  int group;
  u32 turns_taken = 0;

  // A group that has a step to itself arrives for both.
  __device__ void announce(Turn turn, int event) const {
    queue.barrier(turn.position(), event).arrive_for_warp(turn.is(Turn::SHARED) ? 1 : GROUPS);
  }

  // Through a reduction, so that all that follows from a turn lies in uniform registers.
  __device__ Turn take_turn() {
    queue.wait(turns_taken, Step::TURN_GIVEN + group);
    return {__reduce_or_sync(ALL_LANES, queue[turns_taken++].turns[group].bits)};
  }

  __device__ Slab slab(Turn turn) const {
    const u32 keys = rings.keys[turn.key_buffer()], values = rings.values[turn.value_buffer()];
    return {queue, turn, keys, values, rings.extra()};
  }
};

// `read` takes a group's `Reader`. The groups get the registers that the other warps give up.
template <int GroupRegisters, int MoreBytes = 0, class Format, class Read>
__device__ inline void play_roles(char* memory, const Problem& p, const Format& format, Read read) {
  const Rings<Format> rings{{u32(__cvta_generic_to_shared(memory))}};
  const Queue queue{reinterpret_cast<Step*>(memory + rings.QUEUE_AT)};
  queue.init();
  if (threadIdx.x == 0) atomicAdd(p.counters + BLOCKS_STARTED, 1);
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == GROUPS) {
    shrink_registers<504 - GROUPS * GroupRegisters>();
    if (warp % 4 == 0) {
      Planner<Format>(p, queue).plan_all();
    } else if (warp % 4 == 1 && is_elected()) {
      load_slabs<MoreBytes>(queue, rings.keys, Step::KEYS_LANDED, Step::KEYS_USED,
                            [&](const Copy& copy) { format.load_keys(copy); });
    } else if (warp % 4 == 2 && is_elected()) {
      load_slabs<MoreBytes>(queue, rings.values, Step::VALUES_LANDED, Step::VALUES_USED,
                            [&](const Copy& copy) { format.load_values(copy); });
    }
  } else {
    grow_registers<GroupRegisters>();
    read(Reader<Format>{queue, rings, warp / 4});
  }
}

}  // namespace block_sparse
