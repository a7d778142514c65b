// 3D neighbourhood attention on Hopper, for any layout of the tokens.
//
// A warpgroup takes a tile of 4x4x4 queries, one frame (step of T) to a warp, and reads only that
// tile's halo of keys. The tiles of a column, which differ only in T, want the same patch of each
// frame. So a block walks down a run of a column's tiles: a loading warpgroup streams each frame's
// patch through a ring once, as slabs of BOX_H x BOX_W keys, and GROUPS warpgroups take the tiles
// in turn and pick their frames from the ring. A warp skips the softmax of frames outside its
// window. Blocks are persistent, and the ring runs on from one run into the next.
//
// A Layout gives query(), output(), load_slab(), LOADERS, USES_TMA and HAS_PADDING.
#pragma once

#include "hopper_attention.cuh"

namespace neighborhood {

using namespace hopper;
using i64 = long long;
using Core = Attention<T, DIM, BOX_H * BOX_W>;

constexpr int SIDE = 4;
constexpr int GROUPS = JITKERN_THREADS / GROUP_THREADS - 1;
constexpr int Q_BYTES = Core::PANELS * Core::Q_PANEL_BYTES;
constexpr int K_BYTES = Core::PANELS * Core::K_PANEL_BYTES;
constexpr int SLAB_BYTES = K_BYTES + Core::PANELS * Core::V_PANEL_BYTES;
constexpr int STAGES = (JITKERN_SHARED_BYTES - GROUPS * Q_BYTES) / SLAB_BYTES;
static_assert(GROUPS * Q_BYTES + STAGES * SLAB_BYTES + Ring<STAGES>::BARRIER_BYTES ==
                  JITKERN_SHARED_BYTES,
              "the host plans runs by STAGES, so it must lay out shared memory as we do");

// The block's registers, less the loader's, shared between the other groups.
constexpr int LOADER_REGISTERS = 32;
constexpr int GROUP_REGISTERS =
    (65536 / JITKERN_THREADS / 8 * 8 * (GROUPS + 1) - LOADER_REGISTERS) / GROUPS / 8 * 8;

// Boxes of 8x8 cover any patch. Wider ones stack into a square, which must hold the whole patch.
constexpr bool SQUARE_PATCH = BOX_W != 8;

__device__ inline int divide_up(int a, int b) { return (a + b - 1) / b; }
__device__ inline int clamp(int x, int low, int high) { return max(low, min(x, high)); }

struct Axis {
  int length, window;

  __device__ int tiles() const { return divide_up(length, SIDE); }
  __device__ int halo() const { return min(window + SIDE - 1, length); }
  // The first key that query i sees. It also holds for the padding past the last query.
  __device__ int start(int i) const { return clamp(i - window / 2, 0, length - window); }
  __device__ int halo_start(int tile) const { return start(SIDE * tile); }
  __device__ int halo_end(int tile) const { return start(SIDE * tile + SIDE - 1) + window; }
};

struct Run {
  int batch, head, tile_h, tile_w, first_tile, end_tile;
};

struct Problem {
  Axis t, h, w;
  int heads;
  float scale;  // positive, and times log2(e)
  int runs, tiles_per_run, heads_together;

  __device__ int slabs_h() const { return SQUARE_PATCH ? BOX_W / BOX_H : divide_up(h.halo(), BOX_H); }
  __device__ int slabs_w() const { return SQUARE_PATCH ? 1 : divide_up(w.halo(), BOX_W); }

  // Runs that are under way together are neighbours in H and W, and share their halos in L2.
  __device__ Run run(u32 index) const {
    auto take = [&](u32 count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    const int near_head = take(heads_together), tile_w = take(w.tiles()), tile_h = take(h.tiles());
    const int first_tile = take(divide_up(t.tiles(), tiles_per_run)) * tiles_per_run;
    const int head = take(heads / heads_together) * heads_together + near_head;
    return {int(index), head, tile_h, tile_w, first_tile, min(first_tile + tiles_per_run, t.tiles())};
  }
};

struct Shared {
  u32 base;

  __device__ u32 queries(int group) const { return base + group * Q_BYTES; }
  __device__ u32 keys(u32 position) const { return queries(GROUPS) + position % STAGES * SLAB_BYTES; }
  __device__ Ring<STAGES> ring() const { return {queries(GROUPS) + STAGES * SLAB_BYTES}; }

  // Rows past a box's last key get a weight of zero, which would not cancel a stray NaN.
  __device__ void zero_spare_values() const {
    constexpr int USED = BOX_H * BOX_W * ROW_BYTES;
    for (int panel = 0; panel < STAGES * Core::PANELS; ++panel) {
      const u32 values = keys(panel / Core::PANELS) + K_BYTES;
      if (USED + 16 * threadIdx.x < Core::V_PANEL_BYTES) {
        zero_16_bytes(values + panel % Core::PANELS * Core::V_PANEL_BYTES + USED + 16 * threadIdx.x);
      }
    }
  }
};

template <class Layout>
__device__ inline void stream_slabs(const Layout& layout, const Problem& p, Shared shared) {
  u32 position = 0;
  for (u32 index = blockIdx.x; index < p.runs; index += gridDim.x) {
    const Run run = p.run(index);
    const int h = p.h.halo_start(run.tile_h), w = p.w.halo_start(run.tile_w);
    const int end = p.t.halo_end(run.end_tile - 1);
    for (int t = p.t.halo_start(run.first_tile); t < end; ++t) {
      for (int across = 0; across < p.slabs_w(); ++across) {
#pragma unroll 1
        for (int down = 0; down < p.slabs_h(); ++down, ++position) {
          shared.ring().wait_empty(position);
          layout.load_slab(p, run, t, h + down * BOX_H, w + across * BOX_W, shared.keys(position),
                           shared.ring().full(position));
        }
      }
    }
  }
  if constexpr (!Layout::USES_TMA) wait_for_copies();
}

// Which keys of a frame's patch this thread's two queries see, as `Attention::hide` wants them.
// The two are in one column of the tile, two rows apart.
struct Masks {
  int pair;  // this thread holds keys 2 * pair and the next, of every eight
  int from_w, from_h[2];  // where their windows start in the patch
  u32 ready[SQUARE_PATCH ? BOX_W / BOX_H : 1][2];

  __device__ Masks(const Problem& p, const Run& run) {
    const int lane = fresh_lane(), query = lane / 4, h = SIDE * run.tile_h + query / SIDE;
    pair = lane % 4;
    from_w = p.w.start(SIDE * run.tile_w + query % SIDE) - p.w.halo_start(run.tile_w);
    from_h[0] = p.h.start(h) - p.h.halo_start(run.tile_h);
    from_h[1] = p.h.start(h + 2) - p.h.halo_start(run.tile_h);
    if constexpr (SQUARE_PATCH) {
      const u32 across = columns(p, 0);
#pragma unroll
      for (int slab = 0; slab < BOX_W / BOX_H; ++slab) {
        ready[slab][0] = across & rows(p, 0, slab * BOX_H);
        ready[slab][1] = across & rows(p, 1, slab * BOX_H);
      }
    }
  }

  template <class Step> __device__ void for_each_slab(const Problem& p, Step step) const {
    if constexpr (SQUARE_PATCH) {
#pragma unroll
      for (const auto& mask : ready) step(mask[0], mask[1]);
    } else {
      for (int w = 0; w < p.w.halo(); w += BOX_W) {
        const u32 across = columns(p, w);
#pragma unroll 1
        for (int h = 0; h < p.h.halo(); h += BOX_H) step(across & rows(p, 0, h), across & rows(p, 1, h));
      }
    }
  }

  // Those of this thread's keys that are in [low, high) of a slab.
  __device__ u32 between(u32 low, u32 high) const {
    auto before = [&](u32 n) { return 1u << (n / 8 * 2 + clamp(n % 8 - 2 * pair, 0, 2)); };
    return before(high) - before(low);
  }

  __device__ u32 columns(const Problem& p, int box_w) const {
    const int low = clamp(from_w - box_w, 0, BOX_W);
    const int high = clamp(from_w - box_w + p.w.window, 0, BOX_W);
    if constexpr (BOX_W == 8) return between(low, high) * 0x5555;
    u32 mask = 0;
#pragma unroll
    for (int row = 0; row < BOX_H; ++row) mask |= between(row * BOX_W + low, row * BOX_W + high);
    return mask;
  }

  __device__ u32 rows(const Problem& p, int query, int box_h) const {
    const int from = from_h[query] - box_h;
    const int low = clamp(from, 0, BOX_H), high = clamp(from + p.h.window, 0, BOX_H);
    if constexpr (BOX_W == 8) return (1u << 2 * high) - (1u << 2 * low);
    return between(low * BOX_W, high * BOX_W);
  }
};

// Calls `move(address, h, w, element)` for each 16 bytes that this lane moves of its warp's rows.
template <class Move> __device__ inline void for_own_chunks(const Run& run, u32 rows, Move move) {
  const int lane = fresh_lane(), chunk = lane % 8, w = lane / 8;
#pragma unroll
  for (int h = 0; h < SIDE; ++h) {
#pragma unroll
    for (int panel = 0; panel < Core::PANELS; ++panel) {
      move(rows + panel * Core::Q_PANEL_BYTES + swizzled(SIDE * h + w, chunk),
           SIDE * run.tile_h + h, SIDE * run.tile_w + w, panel * ROW_ELEMENTS + 8 * chunk);
    }
  }
}

template <class Layout> struct Group {
  const Layout& layout;
  const Problem& p;
  Shared shared;
  int group, warp;
  u32 released = 0;  // the first position that this group still holds or has yet to see

  __device__ u32 own_rows() const { return shared.queries(group) + warp * 16 * ROW_BYTES; }

  __device__ void release_up_to(u32 position) {
    for (; released < position; ++released) {
      shared.ring().wait_full(released);
      shared.ring().release(released);
    }
  }

  __device__ void attend_all() {
    const int slabs = p.slabs_h() * p.slabs_w();
    u32 run_position = 0;
    int tiles_before_ours = group;
    for (u32 index = blockIdx.x; index < p.runs; index += gridDim.x) {
      const Run run = p.run(index);
      const u32 frame_zero = run_position - p.t.halo_start(run.first_tile) * slabs;
      run_position = frame_zero + p.t.halo_end(run.end_tile - 1) * slabs;
      int tile = run.first_tile + tiles_before_ours;
      for (; tile < run.end_tile; tile += GROUPS) {
        // Our next tile may start on frames that this one reads too; those stay in the ring. The
        // host picks runs in which they fit.
        const bool more = tile + GROUPS < run.end_tile;
        attend(run, tile, frame_zero + p.t.halo_start(tile) * slabs,
               more ? frame_zero + p.t.halo_start(tile + GROUPS) * slabs : run_position);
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
      copy_16_bytes(address, row + element);
    });

    const Masks masks(p, run);
    release_up_to(position);
    wait_for_copies();
    fence_async_proxy();
    sync_group(group);

    Core core;
    // Frames count from the start of this warp's window.
    const int end = p.t.halo_end(tile) - p.t.start(t);
    for (int frame = p.t.halo_start(tile) - p.t.start(t); frame < end; ++frame) {
      masks.for_each_slab(p, [&](u32 upper, u32 lower) {
        shared.ring().wait_full(position);
        if constexpr (!Layout::USES_TMA) fence_async_proxy();
        const Operand keys = Operand::at(shared.keys(position));
        Core::Scores scores;
        Core::Weights weights;
        Core::start_scores(scores, Operand::at(shared.queries(group)), keys);
        u32 visible[2] = {upper, lower};
        pin(visible);
        Core::finish_scores(scores);
        if (u32(frame) < u32(p.t.window)) {
          Core::hide(scores, visible);
          core.weigh(scores, p.scale, weights);
        } else {
          Core::ignore(weights);
        }
        core.add_values(weights, keys.plus(K_BYTES));
        if (position < keep_from) shared.ring().release(position);
        ++position;
      });
    }
    released = min(position, keep_from);

    // The output is staged where the queries were, so that it leaves in whole rows.
    sync_group(group);
    core.store(own_rows());
    for_own_chunks(run, own_rows(), [&](u32 address, int h, int w, int element) {
      const bool real = t < p.t.length && h < p.h.length && w < p.w.length;
      if (real || Layout::HAS_PADDING) {
        const uint4 chunk = real ? load_shared(address) : uint4{};
        *reinterpret_cast<uint4*>(layout.output(p, run, t, h, w) + element) = chunk;
      }
    });
  }
};

template <class Layout> __device__ inline void run_block(const Layout& layout, const Problem& p) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{u32(__cvta_generic_to_shared(memory))};
  shared.ring().init(Layout::LOADERS, 4 * GROUPS);
  shared.zero_spare_values();
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == GROUPS) {
    shrink_registers<LOADER_REGISTERS>();
    if (threadIdx.x % GROUP_THREADS < Layout::LOADERS) stream_slabs(layout, p, shared);
  } else {
    grow_registers<GROUP_REGISTERS>();
    Group<Layout>{layout, p, shared, warp / 4, warp % 4}.attend_all();
  }
}

}  // namespace neighborhood
