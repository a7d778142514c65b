// Neighbourhood attention on tiled [B, rows, heads, DIM] tensors: tiles of 4x4x4 for Q and the
// output, 4x4x8 for K and V, with T fastest both between tiles and inside one. A halo is no TMA
// box here, so the producer warpgroup gathers its rows. Padding is never read.
#include "neighborhood_column_sm90.cuh"

namespace neighborhood {

template <int Width> __device__ inline u32 tiled_row(const Problem& p, u32 t, u32 h, u32 w) {
  const u32 tile = (w / Width * p.h.tiles() + h / 4) * p.t.tiles() + t / 4;
  return (tile * Width + w % Width) * 16 + h % 4 * 4 + t % 4;
}

struct Rows {
  const T* data;
  i64 batch;
  int row;
  i64 head;

  __device__ const T* first(const Run& run) const {
    return data + run.batch * batch + run.head * head;
  }

  // In bytes, so that it is one widening multiply-add.
  __device__ const T* below(const T* start, u32 rows) const {
    const u32 row_bytes = row * sizeof(T);
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(start) + u64(rows) * row_bytes);
  }
};

struct Tiled {
  static constexpr int PRODUCER_THREADS = GROUP_THREADS;
  static constexpr bool USES_TMA = false, HAS_PADDING = true;

  Rows q, k, v;
  T* out;

  __device__ const T* query(const Problem& p, const Run& run, int t, int h, int w) const {
    return q.below(q.first(run), tiled_row<4>(p, t, h, w));
  }

  __device__ T* output(const Problem& p, const Run& run, int t, int h, int w) const {
    const i64 rows = 64 * p.t.tiles() * p.h.tiles() * p.w.tiles();
    return out + ((run.batch * rows + tiled_row<4>(p, t, h, w)) * p.heads + run.head) * DIM;
  }

  // Eight threads copy a key, so a pass moves 16 keys. Each of the eight finds the row for one
  // pass. A key outside the grid is masked, so the nearest real one stands in.
  __device__ void load_kv_tile(const Problem& p, const Run& run, int t, int h, int w, u32 kv,
                               Barrier full) const {
    constexpr int KEYS = BOX_H * BOX_W;
    static_assert(KEYS <= 16 * 8);
    const u32 chunk = threadIdx.x % 8, first = threadIdx.x % GROUP_THREADS / 8;
    const int key = first + 16 * chunk;
    const u32 found = tiled_row<8>(p, t, min(h + key / BOX_W, p.h.length - 1),
                                   min(w + key % BOX_W, p.w.length - 1));
    const T *keys = k.first(run) + 8 * chunk, *values = v.first(run) + 8 * chunk;
#pragma unroll
    for (int pass = 0; 16 * pass < KEYS; ++pass) {
      const u32 row = __shfl_sync(ALL_LANES, found, pass, 8);
      const u32 to = kv + swizzled(first, chunk) + 16 * pass * ROW_BYTES;
      if (16 * pass + first >= KEYS) break;  // only in the last pass, after the last shuffle
#pragma unroll
      for (int panel = 0; panel < Mainloop::PANELS; ++panel) {
        const int channel = panel * ROW_ELEMENTS;
        cp_async_16(to + panel * Mainloop::K_PANEL_BYTES, k.below(keys, row) + channel);
        cp_async_16(to + K_BYTES + panel * Mainloop::V_PANEL_BYTES, v.below(values, row) + channel);
      }
    }
    full.arrive_after_copies();
  }
};

__global__ void __launch_bounds__(JITKERN_THREADS, 1) neighborhood_tiled(
    const T* q, const T* k, const T* v, T* out,
    int frames, int height, int width, int window_t, int window_h, int window_w, int heads,
    float scale, int tiles_per_run, int work_tiles, int* counter,
    i64 q_batch, int q_row, i64 q_head, i64 k_batch, int k_row, i64 k_head,
    i64 v_batch, int v_row, i64 v_head) {
  run_block(Tiled{{q, q_batch, q_row, q_head}, {k, k_batch, k_row, k_head},
                  {v, v_batch, v_row, v_head}, out},
            Problem{{frames, window_t}, {height, window_h}, {width, window_w}, heads, scale,
                    tiles_per_run},
            TileScheduler{counter, u32(work_tiles), gridDim.x});
}

}  // namespace neighborhood
