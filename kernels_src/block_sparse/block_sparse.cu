// The 16-bit form of block_sparse_kernel.cuh. K and V are [batch, heads, blocks, rows, DIM], and
// are read in place. Only a job's first slab is searched for its largest score.
#include "block_sparse_group.cuh"
#include "hopper_overlap.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_LAST_ROW;
  using Layout = Panels<DIM, KEYS>;
  static constexpr int KEY_BYTES = Layout::BYTES, VALUE_BYTES = Layout::BYTES;

  const Problem& p;
  const jitkern::TensorMap &k_tall, &k_short, &v_tall, &v_short;

  __device__ static void load(const Copy& copy, const jitkern::TensorMap& map) {
#pragma unroll
    for (int panel = 0; panel < Layout::COUNT; ++panel) {
      load_box(copy.buffer + panel * Layout::PANEL_BYTES + copy.slot * SHORT * Layout::WIDTH, map,
               copy.landed, panel * Layout::CHANNELS, copy.piece.row, copy.piece.block, copy.head,
               copy.batch);
    }
  }

  __device__ void load_keys(const Copy& c) const { load(c, c.rows == TALL ? k_tall : k_short); }
  __device__ void load_values(const Copy& c) const { load(c, c.rows == TALL ? v_tall : v_short); }

  __device__ static void write_constants(char*) {}

  struct Math;
};

struct Format::Math : Overlap<T, DIM, KEYS> {
  __device__ void load_queries(const Format&, const Job&, const T* rows, i64 stride,
                               const int (&tokens)[2], float logit_scale) {
    load_rows(q, rows, stride, tokens);
    pin(q);
    scale = logit_scale;
  }

  __device__ void take_scores(const Slab& slab) {
    pin(scores);
    if (!slab.masked()) return;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int row = slab.step().pieces[slot].row + 2 * int(threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row + i / 4 * 8 + i % 2 < 0) scores[8 * slot + i] = minus_infinity();
      }
    }
  }

  __device__ void weigh_first(const Slab& slab) {
    start_scores(slab.landed_keys());
    wait_for_products();
    take_scores(slab);
    weigh_exactly();
  }

  __device__ void start_next(const Slab& previous, const Slab& slab) {
    pin(out);
    start_scores(slab.landed_keys());
    start_values(previous.landed_values());
  }

  // False if the slab has to be scored again.
  __device__ bool weigh_next(const Slab&, const Slab& slab, int group) {
    wait_for_products<1>();
    take_scores(slab);
    exponentiate(scale);
    return settle(group);
  }

  __device__ void add_last_values(const Slab& slab) {
    pin(out);
    start_values(slab.landed_values());
    finish_values();
  }

  __device__ float logit_base(int row) const { return reference[row]; }

  __device__ void normalise(const Format&, const Job&, const PerRow& inverse) {
    shrink_out(inverse);
  }
};

}  // namespace block_sparse

#define MAP const __grid_constant__ jitkern::TensorMap
#define FORMAT_PARAMETERS MAP k_tall, MAP k_short, MAP v_tall, MAP v_short
#define FORMAT_ARGUMENTS k_tall, k_short, v_tall, v_short
#include "block_sparse_kernel.cuh"
