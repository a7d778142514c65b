// The 16-bit form of block_sparse_kernel_sm90.cuh. K and V are [batch, heads, blocks, rows, DIM],
// and are read in place. Only a work tile's first KV tile is searched for its largest score.
#include "block_sparse_consumer_sm90.cuh"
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
  __device__ void load_queries(const Format&, const WorkTile&, const T* rows, i64 stride,
                               const int (&tokens)[2], float logit_scale) {
    load_rows(q, rows, stride, tokens);
    fence_operand(q);
    scale = logit_scale;
  }

  __device__ void take_scores(const KvTile& kv) {
    fence_operand(scores);
    kv.fill_overhangs(scores, minus_infinity());
  }

  __device__ void softmax_first(const KvTile& kv) {
    start_qk(kv.wait_keys());
    wgmma_wait();
    take_scores(kv);
    softmax_exact();
  }

  __device__ void start_next(const KvTile& previous, const KvTile& kv) {
    fence_operand(acc_o);
    start_qk(kv.wait_keys());
    start_pv(previous.wait_values());
  }

  // False if the KV tile has to be scored again.
  __device__ bool softmax_next(const KvTile&, const KvTile& kv, int group) {
    wgmma_wait<1>();
    take_scores(kv);
    exponentiate(scale);
    return finish_softmax(group);
  }

  __device__ void gemm_last_pv(const KvTile& kv) {
    fence_operand(acc_o);
    start_pv(kv.wait_values());
    finish_pv();
  }

  __device__ float logit_base(int row) const { return row_max[row]; }

  __device__ void normalise(const Format&, const WorkTile&, const PerRow& inverse) {
    rescale_o(inverse);
  }
};

}  // namespace block_sparse

#define MAP const __grid_constant__ jitkern::TensorMap
#define FORMAT_PARAMETERS MAP k_tall, MAP k_short, MAP v_tall, MAP v_short
#define FORMAT_ARGUMENTS k_tall, k_short, v_tall, v_short
#include "block_sparse_kernel_sm90.cuh"
