// The 16-bit form of attention_kernel_sm90.cuh. K and V are read in place.
#include "attention_pipeline_sm90.cuh"
#include "hopper_math_16bit.cuh"

namespace attention {

struct Format {
  using Layout = Panels<DIM, KEYS>;
  static constexpr bool IS_IN_PLACE = true, HOLDS_QUERIES = CONSUMERS == 2;
  static constexpr int KEY_BYTES = Layout::BYTES, VALUE_BYTES = Layout::BYTES, EXTRA_BYTES = 0;
  static constexpr int STAGES = DIM == 64 ? 4 : 3, VALUES_LOADED = VALUE_BYTES;

  const Problem& p;
  const jitkern::TensorMap &k, &v;

  __device__ void load_keys(u32 to, Barrier landed, const WorkTile& work, int tile) const {
    load_box<Layout>(to, k, landed, tile * KEYS, work.key_head, work.batch);
  }

  __device__ void load_values(u32 to, Barrier landed, const WorkTile& work, int tile) const {
    load_box<Layout>(to, v, landed, tile * KEYS, work.key_head, work.batch);
  }

  __device__ void prefetch_maps() const { prefetch_map(k), prefetch_map(v); }
  __device__ static void write_constants(char*) {}

  struct Math;
};

struct Format::Math : Math16bit<T, DIM, KEYS, HOLDS_QUERIES> {
  __device__ void load_queries(const Format&, const WorkTile&, const Shared<Format>& shared,
                               u32 round, int group, float logit_scale) {
    queries = shared.queries(round, group), scale = logit_scale;
    if (!HOLDS_QUERIES) return;
    const int lane = fresh_lane(), row = threadIdx.x / 32 % 4 * 16 + lane % 16;
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      const u32 panel = queries + step / 4 * QueryLayout::PANEL_BYTES;
      ldmatrix(q + 4 * step, panel + swizzled(row, step % 4 * 2 + lane / 16));
    }
    fence_operand(q);
  }

  __device__ void normalise(const Format&, const WorkTile&, const PerRow& inverse) {
    rescale_o(inverse);
  }
};

}  // namespace attention

#define MAP const __grid_constant__ jitkern::TensorMap
#define FORMAT_PARAMETERS MAP k, MAP v
#define FORMAT_ARGUMENTS k, v
#include "attention_kernel_sm90.cuh"
