// The 8-bit form of block_sparse_kernel_sm90.cuh, on keys and values from block_quantise.py.
#include "block_sparse_consumer_sm90.cuh"
#include "hopper_math_8bit.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_FIRST_ROW;
  using Slot = ValueSlot<DIM>;
  static constexpr int KEY_BYTES = KEYS * (DIM + sizeof(float)), VALUE_BYTES = SLOTS * Slot::BYTES;
  static constexpr int KEY_BUFFERS = DIM == 64 ? 7 : 6, VALUE_BUFFERS = KEY_BUFFERS;
  static constexpr int EXTRA_BYTES = CONSUMERS * SLICE * DIM;  // for the queries in INT8
  static constexpr int KEYS_LOADED = KEY_BYTES, VALUES_LOADED = KEYS * DIM;

  const Problem& p;
  const signed char* k;
  const __nv_fp8_e4m3* v;
  const float *key_scales, *statistics;

  __device__ u64 sequence(int batch, int head) const { return u32(batch * p.key_heads + head); }

  __device__ const float* statistics_of(const WorkTile& work) const {
    return statistics + sequence(work.batch, work.key_head) * STATISTICS * DIM;
  }

  // A slot with nothing to hold takes a block's first, which is always written.
  __device__ u64 first_row(const Copy& copy) const {
    return sequence(copy.batch, copy.head) * u32(p.key_blocks * p.block_size) +
           u32(copy.piece.block * p.block_size + max(copy.piece.row, 0));
  }

  __device__ void load_keys(const Copy& copy) const {
    const u32 place = copy.slot * SHORT, scales = copy.buffer + KEYS * DIM;
    const u64 row = first_row(copy);
    tma_load_bytes(copy.buffer + place * DIM, k + row * DIM, copy.rows * DIM, copy.landed);
    tma_load_bytes(scales + 4 * place, key_scales + row, 4 * copy.rows, copy.landed);
  }

  __device__ void load_values(const Copy& copy) const {
    Slot::load(copy.buffer + copy.slot * Slot::BYTES, v + first_row(copy) * DIM, copy.rows,
               copy.landed);
  }

  __device__ static void write_constants(char* memory) {
    Slot::write_quarters(memory + KEY_BUFFERS * KEY_BYTES, VALUE_BUFFERS * SLOTS);
  }

  struct Math;
};

struct Format::Math : Math8bit<DIM, KEYS, Schedule::HALVES> {
  __device__ void load_queries(const Format& format, const WorkTile& work, const T* rows,
                               i64 stride, const int (&tokens)[2], float logit_scale, u32 extra,
                               int group) {
    uint2 fours[DIM / 8];
    load_fours(fours, rows, stride, tokens);
    const u32 room = extra + group * SLICE * DIM;
    keep_queries<T>(fours, format.statistics_of(work), logit_scale, room, group);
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
