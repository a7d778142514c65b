// The general Hopper kernel's work tiles, and the shared memory through which they pass.
//
// A work tile is one head of a tile. A pipeline is a producer thread and the consumers that it
// serves: both of a block's for tiles of 128 queries, and one for tiles of 64.
#pragma once

#include "hopper_overlap.cuh"
#include "neighborhood_boxes_sm90.cuh"

namespace neighborhood {

constexpr int CONSUMERS = 2, PIPELINES = CONSUMERS * 64 / QUERIES, STAGES = 3;
using Buffer = Panels<DIM, KEYS>;  // for queries too

struct Problem {
  Axis axes[AXES];
  int heads, heads_per_key, additional;

  __device__ int tile_rows() const { return axes[0].tile * axes[1].tile * axes[2].tile; }
  __device__ int box_rows() const { return axes[0].box * axes[1].box * axes[2].box; }
  __device__ int kv_tile_keys() const { return box_rows() > FEWER_KEYS ? KEYS : FEWER_KEYS; }

  // How many rows of the output lie between neighbouring tokens of an axis.
  __device__ int rows_per_token(int axis) const {
    return heads * (axis < 1 ? axes[1].length : 1) * (axis < 2 ? axes[2].length : 1);
  }
};

// What a KV tile holds: the box at `origin`, or some additional keys.
struct alignas(16) KvTile {
  int origin[AXES];
  int needs_mask;
  u32 additional[4];  // as a mask for each lane of a quad
};

struct WorkTile {
  Place places[AXES];
  KvTile first_kv;
  int first_row, row_steps[AXES];  // in the output: where the lines start, and their steps
  int kv_tiles;  // or 0, once there are no more work tiles
};

// A stage holds what a consumer needs at one time: a KV tile's keys, and the values of the one
// before, even if that was the last work tile's. Masks are made a step ahead, so it describes the
// KV tile after.
struct Stage {
  u32 index = 0, parity = 0;

  __device__ Stage next() const {
    return index == STAGES - 1 ? Stage{0, parity ^ 1} : Stage{index + 1, parity};
  }
};

struct Metadata {
  WorkTile work_tiles[2];
  KvTile following[STAGES];
  char barriers[Ring<STAGES + 1>::BARRIER_BYTES];
};

struct Pipeline {
  static constexpr int BUFFERS = 1 + 2 * STAGES;

  u32 buffers;
  Metadata& metadata;

  __device__ u32 queries() const { return buffers; }
  __device__ u32 keys(Stage s) const { return buffers + (1 + 2 * s.index) * Buffer::BYTES; }
  __device__ u32 values(Stage s) const { return keys(s) + Buffer::BYTES; }
  __device__ WorkTile& work(u32 round) const { return metadata.work_tiles[round % 2]; }
  __device__ KvTile& following(Stage s) const { return metadata.following[s.index]; }

  __device__ Ring<1> query_ring() const {
    return {u32(__cvta_generic_to_shared(metadata.barriers))};
  }
  __device__ Barrier full(Stage s) const { return {query_ring().barriers + 16 + 16 * s.index}; }
  __device__ Barrier empty(Stage s) const { return {full(s).address + 8}; }

  __device__ void init(const Problem& p) const {
    query_ring().init(1, QUERIES / 16);
    Ring<STAGES>{full({}).address}.init(2, QUERIES / 16);
    // No copy writes the rows past a tile or a box, and a weight of zero would not cancel a NaN.
#pragma unroll 1
    for (int panel = 0; panel < BUFFERS * Buffer::COUNT; ++panel) {
      const int used = (panel < Buffer::COUNT ? p.tile_rows() : p.box_rows()) * Buffer::WIDTH;
#pragma unroll 1
      for (int at = used + 16 * threadIdx.x; at < Buffer::PANEL_BYTES; at += 16 * JITKERN_THREADS) {
        zero_16_bytes(buffers + panel * Buffer::PANEL_BYTES + at);
      }
    }
  }
};

struct Shared {
  char buffers[PIPELINES][Pipeline::BUFFERS][Buffer::BYTES];
  Metadata metadata[PIPELINES];
  MaskTable masks;

  __device__ Pipeline pipeline(int index) {
    return {u32(__cvta_generic_to_shared(buffers[index])), metadata[index]};
  }
};

static_assert(sizeof(Shared) <= JITKERN_SHARED_BYTES);

}  // namespace neighborhood
