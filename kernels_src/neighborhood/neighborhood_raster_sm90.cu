// Neighbourhood attention on [B, T, H, W, heads, DIM] tensors. A KV tile is one TMA box of each of
// K and V, whose maps take heads and channels as one axis. The output is contiguous.
#include "neighborhood_column_sm90.cuh"

namespace neighborhood {

struct Raster {
  static constexpr int PRODUCER_THREADS = 1;
  static constexpr bool USES_TMA = true, HAS_PADDING = false;

  const T* q;
  const jitkern::TensorMap &k, &v;
  T* out;
  i64 q_batch, q_t, q_h, q_w, q_head;
  int k_head, v_head;

  __device__ const T* query(const Problem&, const Run& run, int t, int h, int w) const {
    return q + run.batch * q_batch + t * q_t + h * q_h + w * q_w + run.head * q_head;
  }

  __device__ T* output(const Problem& p, const Run& run, int t, int h, int w) const {
    const i64 token = ((i64(run.batch) * p.t.length + t) * p.h.length + h) * p.w.length + w;
    return out + (token * p.heads + run.head) * DIM;
  }

  __device__ void load_kv_tile(const Problem&, const Run& run, int t, int h, int w, u32 kv,
                               Barrier full) const {
    full.arrive_expecting(2 * BOX_H * BOX_W * DIM * sizeof(T));
#pragma unroll
    for (int panel = 0; panel < Mainloop::PANELS; ++panel) {
      const int channel = panel * ROW_ELEMENTS;
      tma_load(kv + panel * Mainloop::K_PANEL_BYTES, k, full, run.head * k_head + channel, w, h, t,
               run.batch);
      tma_load(kv + K_BYTES + panel * Mainloop::V_PANEL_BYTES, v, full, run.head * v_head + channel,
               w, h, t, run.batch);
    }
  }
};

__global__ void __launch_bounds__(JITKERN_THREADS, 1) neighborhood_raster(
    const T* q, const __grid_constant__ jitkern::TensorMap k,
    const __grid_constant__ jitkern::TensorMap v, T* out,
    int frames, int height, int width, int window_t, int window_h, int window_w, int heads,
    float scale, int tiles_per_run, int work_tiles, int* counter,
    i64 q_batch, i64 q_t, i64 q_h, i64 q_w, i64 q_head, int k_head, int v_head) {
  run_block(Raster{q, k, v, out, q_batch, q_t, q_h, q_w, q_head, k_head, v_head},
            Problem{{frames, window_t}, {height, window_h}, {width, window_w}, heads, scale,
                    tiles_per_run},
            TileScheduler{counter, u32(work_tiles), gridDim.x});
}

}  // namespace neighborhood
