// Who sees what in the Hopper column kernel: halos, runs of tiles, and masks.
//
// A tile's halo is the keys that its queries see between them. One frame of it is a patch.
#pragma once

#include "hopper_async.cuh"

namespace neighborhood {

using namespace hopper;

constexpr int SIDE = 4;  // of a tile of queries

// With SQUARE_PATCH the boxes stack into one square, which must hold the whole patch, and the
// masks are made once for a tile. Without it, any number of boxes cover the patch.
static_assert(SQUARE_PATCH || BOX_W == 8);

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
  int tiles_per_run;

  __device__ int kv_tiles_h() const { return divide_up(SQUARE_PATCH ? BOX_W : h.halo(), BOX_H); }
  __device__ int kv_tiles_w() const { return SQUARE_PATCH ? 1 : divide_up(w.halo(), BOX_W); }

  // Runs that are under way together are neighbours in H and W, and share their halos in L2.
  __device__ Run run(u32 index) const {
    auto take = [&](u32 count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    const int tile_w = take(w.tiles()), tile_h = take(h.tiles());
    const int first_tile = take(divide_up(t.tiles(), tiles_per_run)) * tiles_per_run;
    const int head = take(heads);
    const int end_tile = min(first_tile + tiles_per_run, t.tiles());
    return {int(index), head, tile_h, tile_w, first_tile, end_tile};
  }
};

// Which keys of a frame's patch this thread's two queries see, as `Attention::apply_mask` wants
// them. The two are in one column of the tile, two rows apart.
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
      for (int kv = 0; kv < BOX_W / BOX_H; ++kv) {
        ready[kv][0] = across & rows(p, 0, kv * BOX_H);
        ready[kv][1] = across & rows(p, 1, kv * BOX_H);
      }
    }
  }

  template <class Step> __device__ void for_each_kv_tile(const Problem& p, Step step) const {
    if constexpr (SQUARE_PATCH) {
#pragma unroll
      for (const auto& mask : ready) step(mask[0], mask[1]);
    } else {
      for (int w = 0; w < p.w.halo(); w += BOX_W) {
        const u32 across = columns(p, w);
#pragma unroll 1
        for (int h = 0; h < p.h.halo(); h += BOX_H) {
          step(across & rows(p, 0, h), across & rows(p, 1, h));
        }
      }
    }
  }

  // Those of this thread's keys that are in [low, high) of a KV tile.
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

}  // namespace neighborhood
