// What the warps of a block share: a queue of steps, and rings of buffers for keys and values. A
// step is one KV tile of KEYS keys, for one warpgroup or for both.
#pragma once

#include "block_sparse_scheduler_sm90.cuh"

namespace block_sparse {

constexpr int TALL = 64, SHORT = 16;
constexpr int SLOTS = KEYS / SHORT;

struct alignas(8) Piece {
  int block, row;
};

// All that a group needs to know to start on a step, in one word.
struct Turn {
  static constexpr u32 SHARED = 1, ENDS_WORK = 2, MASKED = 4, STOP = 8, RESUMES = 16, SUSPENDS = 32;
  u32 bits;

  __device__ static Turn of(u32 flags, u32 position, u32 key_buffer, u32 value_buffer) {
    return {flags | key_buffer << 8 | value_buffer << 12 | position << 16};
  }
  __device__ bool is(u32 flags) const { return bits & flags; }
  __device__ u32 key_buffer() const { return bits >> 8 & 15; }
  __device__ u32 value_buffer() const { return bits >> 12 & 15; }
  __device__ u32 position() const { return bits >> 16; }  // its low bits, which are all that count
};

struct Step {
  static constexpr int NO_MORE = -1;
  enum Event {
    SCHEDULED, TURN_GIVEN, KEYS_LANDED = TURN_GIVEN + CONSUMERS, VALUES_LANDED, KEYS_USED,
    VALUES_USED, EVENTS
  };

  u64 barriers[EVENTS];
  Turn turns[CONSUMERS];  // these and their barriers go by each group's own count of turns
  int tall_slots;         // or NO_MORE
  WorkTile work;
  Piece pieces[SLOTS];  // for each slot of 16 rows, where they start
};

// Barriers belong to steps rather than to buffers, and each passes one phase for each use of its
// step. So a group need not look at the other's KV tiles. A step is free once its values are used.
struct Queue {
  static constexpr int DEPTH = 16;
  Step* steps;

  __device__ Step& operator[](u32 position) const { return steps[position % DEPTH]; }

  __device__ Barrier barrier(u32 position, int event) const {
    return {u32(__cvta_generic_to_shared(&(*this)[position].barriers[event]))};
  }

  __device__ void wait(u32 position, int event) const {
    barrier(position, event).wait(position / DEPTH & 1);
  }

  __device__ void init() const {
    if (const int event = threadIdx.x / DEPTH; event < Step::EVENTS) {
      barrier(threadIdx.x, event).init(event < Step::KEYS_USED ? 1 : 4 * CONSUMERS);
    }
  }
};

template <int Count, int Bytes> struct Buffers {
  static constexpr int COUNT = Count;
  static_assert(CONSUMERS < Count && Count < Queue::DEPTH / 2);
  u32 base;

  __device__ u32 operator[](u32 index) const { return base + index * Bytes; }
};

// Shared memory holds the two rings, then extra bytes that are the format's own, then the queue.
template <class Format> struct Rings {
  static constexpr int EXTRA_AT =
      Format::KEY_BUFFERS * Format::KEY_BYTES + Format::VALUE_BUFFERS * Format::VALUE_BYTES;
  static constexpr int QUEUE_AT = EXTRA_AT + Format::EXTRA_BYTES;
  static_assert(QUEUE_AT + Queue::DEPTH * sizeof(Step) <= JITKERN_SHARED_BYTES);

  Buffers<Format::KEY_BUFFERS, Format::KEY_BYTES> keys;
  Buffers<Format::VALUE_BUFFERS, Format::VALUE_BYTES> values{keys[Format::KEY_BUFFERS]};

  __device__ u32 extra() const { return keys[0] + EXTRA_AT; }
};

// A piece on its way into a buffer.
struct Copy {
  u32 buffer;
  int slot, rows, batch, head;
  Piece piece;
  Barrier landed;

  // From [batch, heads, blocks, rows, DIM], through a map for each height of piece.
  template <class Layout>
  __device__ void in_boxes(const jitkern::TensorMap& tall, const jitkern::TensorMap& low) const {
#pragma unroll
    for (int panel = 0; panel < Layout::COUNT; ++panel) {
      tma_load(buffer + panel * Layout::PANEL_BYTES + slot * SHORT * Layout::WIDTH,
               rows == TALL ? tall : low, landed, panel * Layout::CHANNELS, piece.row, piece.block,
               head, batch);
    }
  }
};

// `load` copies so many `bytes` for each KV tile.
template <class Ring, class Load>
__device__ inline void load_kv_tiles(Queue queue, Ring ring, int bytes, int landed, int used,
                                     Load load) {
  for (u32 position = 0, index = 0;; ++position, index = index + 1 < Ring::COUNT ? index + 1 : 0) {
    queue.wait(position, Step::SCHEDULED);
    const Step& step = queue[position];
    const int batch = step.work.batch, head = step.work.key_head, tall_slots = step.tall_slots;
    if (tall_slots == Step::NO_MORE) return;
    if (position >= Ring::COUNT) queue.wait(position - Ring::COUNT, used);
    const u32 buffer = ring[index];
    const Barrier barrier = queue.barrier(position, landed);
    barrier.arrive_expecting(bytes);
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot += TALL / SHORT) {
      if (slot < tall_slots) {
        load(Copy{buffer, slot, TALL, batch, head, step.pieces[slot], barrier});
      }
    }
#pragma unroll 1
    for (int slot = tall_slots; slot < SLOTS; ++slot) {
      load(Copy{buffer, slot, SHORT, batch, head, step.pieces[slot], barrier});
    }
  }
}

}  // namespace block_sparse
