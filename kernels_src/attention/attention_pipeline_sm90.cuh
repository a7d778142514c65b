// What the warps of a persistent block share: a work tile's queries, and rings of keys and values.
//
// A work tile has 64 rows of one head for each consumer warpgroup in use. It goes through its plain
// KV tiles, of which every row sees every key, and then through its masked ones. The others are
// never loaded.
#pragma once

#include "hopper_overlap.cuh"

namespace attention {

using namespace hopper;

constexpr int SLICE = 64, CONSUMERS = JITKERN_THREADS / GROUP_THREADS - 1;
using QueryLayout = Panels<DIM, SLICE>;
constexpr int BIAS_BYTES = KEYS * sizeof(float);

struct Problem {
  int heads, key_heads, queries, keys, head_size;
  int groups;  // the consumers in use
  int query_tiles;
  bool is_causal, has_mask;
  // For each row of a mask, as attention_mask.py makes them.
  const int *tiles, *counts;
  const float* biases;
  int mask_batch, mask_head;

  __device__ int kv_tiles() const { return (keys + KEYS - 1) / KEYS; }
};

struct alignas(16) WorkTile {
  static constexpr int NO_MORE = -1;
  int plain, steps;  // its plain KV tiles, and all of them or NO_MORE
  int batch, head, key_head, first_row;
};

template <class Format> struct Shared {
  using Stages = Ring<Format::STAGES>;
  // Queries that stay here while they are used need a second buffer, for the next work tile's.
  static constexpr int QUERY_STAGES = Format::HOLDS_QUERIES ? 1 : 2;
  using QueryRing = Ring<QUERY_STAGES>;

  static constexpr int VALUES_AT = QUERY_STAGES * CONSUMERS * QueryLayout::BYTES;
  static constexpr int KEYS_AT = VALUES_AT + Format::STAGES * Format::VALUE_BYTES;
  static constexpr int BIASES_AT = KEYS_AT + Format::STAGES * Format::KEY_BYTES;
  static constexpr int EXTRA_AT = BIASES_AT + Format::STAGES * BIAS_BYTES;
  static constexpr int WORK_AT = EXTRA_AT + Format::EXTRA_BYTES;
  static constexpr int BARRIERS_AT = WORK_AT + 4 * sizeof(WorkTile);
  static constexpr int LAST_AT = BARRIERS_AT + 2 * Stages::BARRIER_BYTES + QueryRing::BARRIER_BYTES;
  static_assert(LAST_AT + 8 <= JITKERN_SHARED_BYTES);

  char* memory;
  u32 base = __cvta_generic_to_shared(memory);

  __device__ u32 queries(u32 round, int group) const {
    return base + (QueryRing::stage(round) * CONSUMERS + group) * QueryLayout::BYTES;
  }

  __device__ u32 extra() const { return base + EXTRA_AT; }
  __device__ u32 keys(u32 position) const { return at(KEYS_AT, Format::KEY_BYTES, position); }
  __device__ u32 values(u32 position) const { return at(VALUES_AT, Format::VALUE_BYTES, position); }
  __device__ u32 biases(u32 position) const { return at(BIASES_AT, BIAS_BYTES, position); }

  __device__ u32 at(int first, int bytes, u32 position) const {
    return base + first + Stages::stage(position) * bytes;
  }

  // The queries' ring keeps the producer within two work tiles of the consumers.
  __device__ WorkTile& work(u32 round) const {
    return reinterpret_cast<WorkTile*>(memory + WORK_AT)[round % 4];
  }

  __device__ Stages key_ring() const { return {base + BARRIERS_AT}; }
  __device__ Stages value_ring() const { return {key_ring().barriers + Stages::BARRIER_BYTES}; }
  __device__ QueryRing query_ring() const { return {base + LAST_AT - QueryRing::BARRIER_BYTES}; }
  __device__ Barrier uncleared() const { return {base + LAST_AT}; }  // for keys and values

  __device__ void init(int groups) const {
    key_ring().init(1, 4 * groups);
    value_ring().init(1, 4 * groups);
    query_ring().init(1, 4 * groups);
    if (threadIdx.x == 0) uncleared().init(2);
    Format::write_constants(memory + VALUES_AT);
  }
};

// From a map of [batch, heads, 1, tokens, head size]. What lies outside it reads as zero.
template <class Layout>
__device__ inline void load_box(u32 to, const jitkern::TensorMap& map, Barrier landed, int row,
                                int head, int batch) {
#pragma unroll
  for (int panel = 0; panel < Layout::COUNT; ++panel) {
    tma_load(to + panel * Layout::PANEL_BYTES, map, landed, panel * Layout::CHANNELS, row, 0, head,
             batch);
  }
}

}  // namespace attention
