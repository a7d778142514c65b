// Neighbourhood attention on tiled [B, rows, heads, DIM] tensors: tiles of 4x4x4 for Q and the
// output, 4x4x8 for K and V, with T fastest both between tiles and inside one. A halo is no TMA
// box here, so the loading warpgroup gathers its rows. Padding is never read.
#include "neighborhood_hopper.cuh"

namespace neighborhood {

template <int Width> __device__ inline u32 tiled_row(const Problem& p, u32 t, u32 h, u32 w) {
  const u32 tile = (w / Width * p.h.tiles() + h / 4) * p.t.tiles() + t / 4;
  return (tile * Width + w % Width) * 16 + h % 4 * 4 + t % 4;
}

struct Rows {
  const T* data;
  i64 batch;
  u32 row;
  i64 head;

  __device__ const T* first(const Run& run) const {
    return data + run.batch * batch + run.head * head;
  }
};

struct Tiled {
  static constexpr int LOADERS = GROUP_THREADS;
  static constexpr bool USES_TMA = false, HAS_PADDING = true;

  Rows q, k, v;
  T* out;

  __device__ const T* query(const Problem& p, const Run& run, int t, int h, int w) const {
    return q.first(run) + u64(tiled_row<4>(p, t, h, w)) * q.row;
  }

  __device__ T* output(const Problem& p, const Run& run, int t, int h, int w) const {
    const i64 rows = 64 * p.t.tiles() * p.h.tiles() * p.w.tiles();
    return out + ((run.batch * rows + tiled_row<4>(p, t, h, w)) * p.heads + run.head) * DIM;
  }

  // Eight threads copy a key. One outside the grid is masked, so the nearest real one stands in.
  __device__ void load_slab(const Problem& p, const Run& run, int t, int h, int w, u32 slab,
                            Barrier full) const {
    constexpr int ROWS_AT_ONCE = 16 / BOX_W;
    const int chunk = threadIdx.x % 8, key = threadIdx.x % GROUP_THREADS / 8;
    const int down = ROWS_AT_ONCE > 1 ? key / BOX_W : 0;
    if (key < ROWS_AT_ONCE * BOX_W) {
      const u32 column = tiled_row<8>(p, t, 0, min(w + key - down * BOX_W, p.w.length - 1));
      const T *keys = k.first(run) + 8 * chunk, *values = v.first(run) + 8 * chunk;
#pragma unroll 2
      for (int step = 0; step < BOX_H; step += ROWS_AT_ONCE) {
        const u64 row = column + tiled_row<8>(p, 0, min(h + step + down, p.h.length - 1), 0);
        const u32 to = slab + swizzled(step * BOX_W + key, chunk);
#pragma unroll
        for (int panel = 0; panel < Core::PANELS; ++panel) {
          copy_16_bytes(to + panel * Core::K_PANEL_BYTES, keys + row * k.row + panel * ROW_ELEMENTS);
          copy_16_bytes(to + K_BYTES + panel * Core::V_PANEL_BYTES,
                        values + row * v.row + panel * ROW_ELEMENTS);
        }
      }
    }
    full.arrive_after_copies();
  }
};

__global__ void __launch_bounds__(JITKERN_THREADS, 1) neighborhood_tiled(
    const T* q, const T* k, const T* v, T* out,
    int frames, int height, int width, int window_t, int window_h, int window_w, int heads,
    float scale, int runs, int tiles_per_run, int heads_together,
    i64 q_batch, u32 q_row, i64 q_head, i64 k_batch, u32 k_row, i64 k_head,
    i64 v_batch, u32 v_row, i64 v_head) {
  run_block(Tiled{{q, q_batch, q_row, q_head}, {k, k_batch, k_row, k_head},
                  {v, v_batch, v_row, v_head}, out},
            Problem{{frames, window_t}, {height, window_h}, {width, window_w}, heads, scale, runs,
                    tiles_per_run, heads_together});
}

}  // namespace neighborhood
