// The 8-bit form of block_sparse_kernel_sm90.cuh, on keys and values from block_quantise.py.
#include "block_sparse_consumer_sm90.cuh"
#include "hopper_math_8bit.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_FIRST_ROW;
  static constexpr int VALUE_BYTES = KEYS * DIM, KEY_BYTES = VALUE_BYTES + KEYS * sizeof(float);
  static constexpr int KEY_BUFFERS = 7, VALUE_BUFFERS = DIM == 64 ? 7 : 6;
  static constexpr int EXTRA_BYTES = CONSTANT_BYTES;

  const Problem& p;
  const void *k, *v;
  const float *key_scales, *statistics;

  __device__ u64 sequence(int batch, int head) const { return u32(batch * p.key_heads + head); }

  __device__ const float* statistics_of(const WorkTile& work) const {
    return statistics + sequence(work.batch, work.key_head) * STATISTICS * DIM;
  }

  // A slot with nothing to hold takes a block's first, which is always written.
  __device__ void load(const Copy& copy, u32 offset, const void* rows, int row_bytes) const {
    const u64 row = sequence(copy.batch, copy.head) * u32(p.key_blocks * p.block_size) +
                    u32(copy.piece.block * p.block_size + max(copy.piece.row, 0));
    tma_load_bytes(copy.buffer + offset + copy.slot * SHORT * row_bytes,
                   static_cast<const char*>(rows) + row * row_bytes, copy.rows * row_bytes,
                   copy.landed);
  }

  __device__ void load_keys(const Copy& copy) const {
    load(copy, 0, k, DIM);
    load(copy, VALUE_BYTES, key_scales, sizeof(float));
  }

  __device__ void load_values(const Copy& copy) const { load(copy, 0, v, DIM); }

  __device__ static void write_constants(char* constants) { hopper::write_constants(constants); }

  struct Math;
};

struct Format::Math : Math8bit<DIM, KEYS> {
  __device__ void load_queries(const Format& format, const WorkTile& work, const T* rows,
                               i64 stride, const int (&tokens)[2], float logit_scale) {
    uint2 fours[DIM / 8];
    load_fours(fours, rows, stride, tokens);
    quantise_queries<T>(fours, format.statistics_of(work), logit_scale, q, scale, centre_logit);
  }

  __device__ void normalise(const Format& format, const WorkTile& work, const PerRow& inverse) {
    dequantise_rows(acc_o, format.statistics_of(work), inverse);
  }
};

}  // namespace block_sparse

#define FORMAT_PARAMETERS \
  const signed char* k, const __nv_fp8_e4m3* v, const float* key_scales, const float* statistics
#define FORMAT_ARGUMENTS k, v, key_scales, statistics
#include "block_sparse_kernel_sm90.cuh"
