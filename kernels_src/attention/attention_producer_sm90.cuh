// The warp that draws work tiles and loads all that they need.
#pragma once

#include "attention_pipeline_sm90.cuh"
#include "hopper_tile_scheduler.cuh"

namespace attention {

template <class Format> struct Producer {
  const Problem& p;
  const Format& format;
  const Shared<Format> shared;
  u32 position = 0, cleared = 0;

  __device__ i64 mask_row(const WorkTile& work) const {
    return work.batch * p.mask_batch + work.head * p.mask_head;
  }

  // A head's last rows come first, since causal attention takes the longest on those.
  __device__ WorkTile describe(u32 index) const {
    const u32 sequence = index / p.query_tiles, head = sequence % p.heads;
    const int rows = SLICE * p.groups;
    const int first_row = ((sequence + 1) * p.query_tiles - 1 - index) * rows;
    WorkTile work{p.keys / KEYS, p.kv_tiles(), int(sequence / p.heads), int(head),
                  int(head / u32(p.heads / p.key_heads)), first_row};
    if (p.is_causal) {
      work.plain = min(work.plain, first_row / KEYS);
      work.steps = min(work.steps, (min(first_row + rows, p.queries) + KEYS - 1) / KEYS);
    } else if (p.has_mask) {
      work.plain = __ldg(p.counts + 2 * mask_row(work));
      work.steps = work.plain + __ldg(p.counts + 2 * mask_row(work) + 1);
    }
    return work;
  }

  __device__ int tile_at(const WorkTile& work, int step) const {
    if (!p.has_mask) return step;
    const int place = step < work.plain ? step : p.kv_tiles() - 1 - (step - work.plain);
    return __ldg(p.tiles + mask_row(work) * p.kv_tiles() + place);
  }

  // A bias of -inf would not hide a NaN, so masked keys and values are cleared on their way.
  __device__ void clear_masked() {
    shared.uncleared().wait(cleared++ % 2);
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < KEYS; row += 32) {
      const float2 pair = load_shared_pair(shared.biases(position) + row / 2 * 8);
      if ((row % 2 ? pair.y : pair.x) != minus_infinity()) continue;
#pragma unroll
      for (int chunk = 0; chunk < DIM / 8; ++chunk) {
        const u32 at = chunk / 8 * Panels<DIM, KEYS>::PANEL_BYTES + swizzled(row, chunk % 8);
        zero_16_bytes(shared.keys(position) + at);
        zero_16_bytes(shared.values(position) + at);
      }
    }
    fence_async_proxy();
    __syncwarp();
    shared.key_ring().full(position).arrive_for_warp();
    shared.value_ring().full(position).arrive_for_warp();
  }

  __device__ void load_kv_tile(const WorkTile& work, int step) {
    const int tile = tile_at(work, step);
    const bool has_biases = p.has_mask && step >= work.plain;
    const bool clears = has_biases && Format::IS_IN_PLACE;
    shared.key_ring().wait_empty(position);
    if (elect_one()) {
      const Barrier landed = clears ? shared.uncleared() : shared.key_ring().full(position);
      landed.arrive_expecting(Format::KEY_BYTES + (has_biases ? BIAS_BYTES : 0));
      format.load_keys(shared.keys(position), landed, work, tile);
      const float* biases = p.biases + (mask_row(work) * p.kv_tiles() + tile) * KEYS;
      if (has_biases) tma_load_bytes(shared.biases(position), biases, BIAS_BYTES, landed);
    }
    shared.value_ring().wait_empty(position);
    if (elect_one()) {
      const Barrier landed = clears ? shared.uncleared() : shared.value_ring().full(position);
      landed.arrive_expecting(Format::VALUES_LOADED);
      format.load_values(shared.values(position), landed, work, tile);
    }
    if (clears) clear_masked();
    ++position;
  }

  __device__ void load_all(const jitkern::TensorMap& q, const TileScheduler& scheduler) {
#pragma unroll 1
    for (u32 index = blockIdx.x, round = 0;; ++round) {
      const bool is_done = index >= scheduler.work_tiles;
      const WorkTile work = is_done ? WorkTile{0, WorkTile::NO_MORE} : describe(index);
      shared.query_ring().wait_empty(round);
      if (elect_one()) {
        const Barrier landed = shared.query_ring().full(round);
        shared.work(round) = work;
        const int groups = is_done ? 0 : p.groups;
        landed.arrive_expecting(groups * QueryLayout::BYTES);
#pragma unroll 1
        for (int group = 0; group < groups; ++group) {
          load_box<QueryLayout>(shared.queries(round, group), q, landed,
                                work.first_row + group * SLICE, work.head, work.batch);
        }
      }
      if (is_done) return;
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) load_kv_tile(work, step);
      index = __reduce_or_sync(ALL_LANES, threadIdx.x % 32 ? 0 : scheduler.fetch_next_work());
    }
  }
};

}  // namespace attention
