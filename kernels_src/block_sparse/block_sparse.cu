// The 16-bit form of block_sparse_kernel.cuh. K and V are [batch, heads, blocks, rows, DIM], and
// are read in place. Only a job's first slab is searched for its largest score.
#include "block_sparse_group.cuh"
#include "hopper_overlap.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_LAST_ROW;
  using Layout = Panels<DIM, KEYS>;
  static constexpr int KEY_BYTES = Layout::BYTES, VALUE_BYTES = Layout::BYTES;
  static constexpr int KEY_BUFFERS = DIM == 64 ? 7 : 4, VALUE_BUFFERS = DIM == 64 ? 7 : 3;
  static constexpr int EXTRA_BYTES = 0;

  const Problem& p;
  const jitkern::TensorMap &k_tall, &k_short, &v_tall, &v_short;

  __device__ void load_keys(const Copy& copy) const { copy.in_boxes<Layout>(k_tall, k_short); }
  __device__ void load_values(const Copy& copy) const { copy.in_boxes<Layout>(v_tall, v_short); }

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
    slab.fill_overhangs(scores, minus_infinity());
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
