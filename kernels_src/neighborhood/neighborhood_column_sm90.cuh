// Hopper's column kernel: plain 3D neighbourhood attention, for any layout of the tokens.
//
// A warpgroup takes a tile of 4x4x4 queries, one frame (step of T) to a warp, and reads only that
// tile's halo of keys. The tiles of a column, which differ only in T, want the same patch of each
// frame. So a block walks down a run of a column's tiles: a producer warpgroup streams each frame's
// patch through a ring once, as KV tiles of BOX_H x BOX_W keys, and the consumers take the tiles
// in turn and pick their frames from the ring. A warp skips the softmax of frames outside its
// window. Blocks are persistent, a work tile is a run, and the ring carries on from one into the
// next.
//
// A Layout gives query(), output(), load_kv_tile(), PRODUCER_THREADS, USES_TMA and HAS_PADDING.
#pragma once

#include "hopper_attention.cuh"
#include "hopper_tile_scheduler.cuh"
#include "neighborhood_patch_sm90.cuh"

namespace neighborhood {

using Mainloop = Attention<T, DIM, BOX_H * BOX_W>;

constexpr int CONSUMERS = JITKERN_THREADS / GROUP_THREADS - 1;
constexpr int Q_BYTES = Mainloop::PANELS * Mainloop::Q_PANEL_BYTES;
constexpr int K_BYTES = Mainloop::PANELS * Mainloop::K_PANEL_BYTES;
constexpr int KV_TILE_BYTES = K_BYTES + Mainloop::PANELS * Mainloop::V_PANEL_BYTES;
constexpr int STAGES = (JITKERN_SHARED_BYTES - CONSUMERS * Q_BYTES) / KV_TILE_BYTES;
constexpr int QUEUE_AT = CONSUMERS * Q_BYTES + STAGES * KV_TILE_BYTES + Ring<STAGES>::BARRIER_BYTES;
constexpr int QUEUE_SLOTS = 16;
static_assert(QUEUE_SLOTS >= STAGES + 2, "a run has one KV tile or more, and is drawn a run early");
static_assert(QUEUE_AT + WorkQueue<QUEUE_SLOTS>::BYTES == JITKERN_SHARED_BYTES,
              "the host plans runs by STAGES, so it must lay out shared memory as we do");

// The block's registers, less the producer's, shared between the consumers.
constexpr int PRODUCER_REGISTERS = 32;
constexpr int CONSUMER_REGISTERS =
    (65536 / JITKERN_THREADS / 8 * 8 * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

struct Shared {
  u32 base;
  WorkQueue<QUEUE_SLOTS> queue;

  __device__ u32 queries(int group) const { return base + group * Q_BYTES; }
  __device__ u32 keys(u32 position) const {
    return queries(CONSUMERS) + position % STAGES * KV_TILE_BYTES;
  }
  __device__ Ring<STAGES> ring() const { return {queries(CONSUMERS) + STAGES * KV_TILE_BYTES}; }

  // Rows past a box's last key get a weight of zero, which would not cancel a stray NaN.
  __device__ void zero_spare_values() const {
    const int spare = BOX_H * BOX_W * ROW_BYTES + 16 * threadIdx.x;
    if (spare >= Mainloop::V_PANEL_BYTES) return;
    for (int stage = 0; stage < STAGES; ++stage) {
      for (int panel = 0; panel < Mainloop::PANELS; ++panel) {
        zero_16_bytes(keys(stage) + K_BYTES + panel * Mainloop::V_PANEL_BYTES + spare);
      }
    }
  }
};

template <class Layout>
__device__ inline void load_kv_tiles(const Layout& layout, const Problem& p,
                                     const TileScheduler& scheduler, Shared shared) {
  u32 position = 0;
  for (u32 index = blockIdx.x, round = 0; index < scheduler.work_tiles; ++round) {
    // A run early, so that a group can fetch its next queries while the others finish this one.
    if (threadIdx.x % GROUP_THREADS == 0) shared.queue.put(round, scheduler.fetch_next_work());
    const Run run = p.run(index);
    const int h = p.h.halo_start(run.tile_h), w = p.w.halo_start(run.tile_w);
    const int end = p.t.halo_end(run.end_tile - 1);
    for (int t = p.t.halo_start(run.first_tile); t < end; ++t) {
      for (int across = 0; across < p.kv_tiles_w(); ++across) {
#pragma unroll 1
        for (int down = 0; down < p.kv_tiles_h(); ++down, ++position) {
          shared.ring().wait_empty(position);
          layout.load_kv_tile(p, run, t, h + down * BOX_H, w + across * BOX_W,
                              shared.keys(position), shared.ring().full(position));
        }
      }
    }
    index = shared.queue.get(round);
  }
  if constexpr (!Layout::USES_TMA) cp_async_wait();
}

// Calls `move(address, h, w, element)` for each 16 bytes that this lane moves of its warp's rows.
template <class Move> __device__ inline void for_own_chunks(const Run& run, u32 rows, Move move) {
  const int lane = fresh_lane(), chunk = lane % 8, w = lane / 8;
#pragma unroll
  for (int h = 0; h < SIDE; ++h) {
#pragma unroll
    for (int panel = 0; panel < Mainloop::PANELS; ++panel) {
      move(rows + panel * Mainloop::Q_PANEL_BYTES + swizzled(SIDE * h + w, chunk),
           SIDE * run.tile_h + h, SIDE * run.tile_w + w, panel * ROW_ELEMENTS + 8 * chunk);
    }
  }
}

template <class Layout> struct Consumer {
  const Layout& layout;
  const Problem& p;
  Shared shared;
  int group, warp;
  u32 released = 0;  // the first position that this group still holds or has yet to see

  __device__ u32 own_rows() const { return shared.queries(group) + warp * 16 * ROW_BYTES; }

  __device__ void release_up_to(u32 position) {
#pragma unroll 1
    for (; released < position; ++released) {
      shared.ring().wait_full(released);
      shared.ring().release(released);
    }
  }

  __device__ void attend_all(u32 runs) {
    const int kv_tiles = p.kv_tiles_h() * p.kv_tiles_w();
    u32 run_position = 0;
    int tiles_before_ours = group;
    for (u32 index = blockIdx.x, round = 0; index < runs;
         index = shared.queue.get_for_warp(round++)) {
      const Run run = p.run(index);
      const u32 frame_zero = run_position - p.t.halo_start(run.first_tile) * kv_tiles;
      run_position = frame_zero + p.t.halo_end(run.end_tile - 1) * kv_tiles;
      int tile = run.first_tile + tiles_before_ours;
      // The next run is drawn only once the last is loaded, for which the ring needs room.
      if (tile >= run.end_tile) {
        release_up_to(frame_zero + p.t.halo_start(run.first_tile) * kv_tiles);
      }
      for (; tile < run.end_tile; tile += CONSUMERS) {
        // Our next tile may start on frames that this one reads too; those stay in the ring. The
        // host picks runs in which they fit.
        const bool more = tile + CONSUMERS < run.end_tile;
        attend(run, tile, frame_zero + p.t.halo_start(tile) * kv_tiles,
               more ? frame_zero + p.t.halo_start(tile + CONSUMERS) * kv_tiles : run_position);
      }
      tiles_before_ours = tile - run.end_tile;
    }
    release_up_to(run_position);
  }

  __device__ void attend(const Run& run, int tile, u32 position, u32 keep_from) {
    const int t = SIDE * tile + warp;
    for_own_chunks(run, own_rows(), [&](u32 address, int h, int w, int element) {
      const T* row = layout.query(p, run, min(t, p.t.length - 1), min(h, p.h.length - 1),
                                  min(w, p.w.length - 1));
      cp_async_16(address, row + element);
    });

    const Masks masks(p, run);
    release_up_to(position);
    cp_async_wait();
    fence_async_proxy();
    sync_group(group);

    Mainloop mainloop;
    // Frames count from the start of this warp's window.
    const int end = p.t.halo_end(tile) - p.t.start(t);
    for (int frame = p.t.halo_start(tile) - p.t.start(t); frame < end; ++frame) {
      masks.for_each_kv_tile(p, [&](u32 upper, u32 lower) {
        shared.ring().wait_full(position);
        if constexpr (!Layout::USES_TMA) fence_async_proxy();
        const Descriptor keys = Descriptor::at(shared.keys(position));
        Mainloop::Scores scores;
        Mainloop::Weights weights;
        Mainloop::start_qk(scores, Descriptor::at(shared.queries(group)), keys);
        u32 visible[2] = {upper, lower};
        fence_operand(visible);
        Mainloop::finish_qk(scores);
        if (u32(frame) < u32(p.t.window)) {
          Mainloop::apply_mask(scores, visible);
          mainloop.softmax(scores, p.scale, weights);
        } else {
          Mainloop::ignore(weights);
        }
        mainloop.gemm_pv(weights, keys.plus(K_BYTES));
        if (position < keep_from) shared.ring().release(position);
        ++position;
      });
    }
    released = min(position, keep_from);

    // The output is staged where the queries were, so that it leaves in whole rows.
    sync_group(group);
    mainloop.store(own_rows());
    for_own_chunks(run, own_rows(), [&](u32 address, int h, int w, int element) {
      const bool real = t < p.t.length && h < p.h.length && w < p.w.length;
      if (real || Layout::HAS_PADDING) {
        const uint4 chunk = real ? load_shared(address) : uint4{};
        *reinterpret_cast<uint4*>(layout.output(p, run, t, h, w) + element) = chunk;
      }
    });
  }
};

template <class Layout>
__device__ inline void run_block(const Layout& layout, const Problem& p,
                                 const TileScheduler& scheduler) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{u32(__cvta_generic_to_shared(memory)), {memory + QUEUE_AT}};
  shared.ring().init(Layout::PRODUCER_THREADS, 4 * CONSUMERS);
  shared.queue.init();
  shared.zero_spare_values();
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == CONSUMERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x % GROUP_THREADS < Layout::PRODUCER_THREADS) {
      load_kv_tiles(layout, p, scheduler, shared);
    }
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer<Layout>{layout, p, shared, warp / 4, warp % 4}.attend_all(scheduler.work_tiles);
  }
}

}  // namespace neighborhood
