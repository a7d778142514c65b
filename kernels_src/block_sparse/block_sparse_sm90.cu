// The 16-bit form of block_sparse_kernel_sm90.cuh. K and V are [batch, heads, blocks, rows, DIM],
// and are read in place.
#include "block_sparse_consumer_sm90.cuh"
#include "hopper_math_16bit.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_LAST_ROW;
  using Layout = Panels<DIM, KEYS>;
  static constexpr int KEY_BYTES = Layout::BYTES, VALUE_BYTES = Layout::BYTES;
  static constexpr int KEY_BUFFERS = DIM == 64 ? 7 : 4, VALUE_BUFFERS = DIM == 64 ? 7 : 3;
  static constexpr int KEYS_LOADED = KEY_BYTES, VALUES_LOADED = VALUE_BYTES, EXTRA_BYTES = 0;

  const Problem& p;
  const jitkern::TensorMap &k_tall, &k_short, &v_tall, &v_short;

  __device__ void load_keys(const Copy& copy) const { copy.in_boxes<Layout>(k_tall, k_short); }
  __device__ void load_values(const Copy& copy) const { copy.in_boxes<Layout>(v_tall, v_short); }

  __device__ static void write_constants(char*) {}

  struct Math;
};

struct Format::Math : Math16bit<T, DIM, KEYS> {
  __device__ void load_queries(const Format&, const WorkTile&, const T* rows, i64 stride,
                               const int (&tokens)[2], float logit_scale, u32, int) {
    load_rows(q, rows, stride, tokens);
    fence_operand(q);
    scale = logit_scale;
  }

  __device__ void normalise(const Format&, const WorkTile&, const PerRow& inverse) {
    rescale_o(inverse);
  }
};

}  // namespace block_sparse

#define MAP const __grid_constant__ jitkern::TensorMap
#define FORMAT_PARAMETERS MAP k_tall, MAP k_short, MAP v_tall, MAP v_short
#define FORMAT_ARGUMENTS k_tall, k_short, v_tall, v_short
#include "block_sparse_kernel_sm90.cuh"
