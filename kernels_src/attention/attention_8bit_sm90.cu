// The 8-bit form of attention_kernel_sm90.cuh, on keys and values from attention_quantise.py.
#include "attention_consumer_sm90.cuh"
#include "hopper_math_8bit.cuh"

namespace attention {

struct Format {
  using Slot = ValueSlot<DIM>;
  static constexpr bool IS_IN_PLACE = false, HOLDS_QUERIES = true;
  static constexpr int SLOTS = KEYS / Slot::KEYS, STAGES = 4;
  static constexpr int EXTRA_BYTES = CONSUMERS * SLICE * DIM;  // for the queries in INT8
  static constexpr int KEY_BYTES = KEYS * (DIM + sizeof(float));
  static constexpr int VALUE_BYTES = SLOTS * Slot::BYTES, VALUES_LOADED = KEYS * DIM;

  const Problem& p;
  const signed char* k;
  const __nv_fp8_e4m3* v;
  const float *key_scales, *statistics;

  __device__ u64 sequence(const WorkTile& work) const {
    return u32(work.batch * p.key_heads + work.key_head);
  }

  __device__ const float* statistics_of(const WorkTile& work) const {
    return statistics + sequence(work) * STATISTICS * DIM;
  }

  __device__ u64 first_row(const WorkTile& work, int tile) const {
    return (sequence(work) * u32(p.kv_tiles()) + u32(tile)) * KEYS;
  }

  __device__ void load_keys(u32 to, Barrier landed, const WorkTile& work, int tile) const {
    const u64 row = first_row(work, tile);
    tma_load_bytes(to, k + row * DIM, KEYS * DIM, landed);
    tma_load_bytes(to + KEYS * DIM, key_scales + row, KEYS * sizeof(float), landed);
  }

  __device__ void load_values(u32 to, Barrier landed, const WorkTile& work, int tile) const {
    Slot::load(to, v + first_row(work, tile) * DIM, KEYS, landed);
  }

  __device__ static void prefetch_maps() {}
  __device__ static void write_constants(char* at) { Slot::write_quarters(at, STAGES * SLOTS); }

  struct Math;
};

struct Format::Math : Math8bit<DIM, KEYS, CONSUMERS == 2 ? Schedule::WHOLE : Schedule::SERIAL> {
  __device__ void load_queries(const Format& format, const WorkTile& work,
                               const Shared<Format>& shared, u32 round, int group,
                               float logit_scale) {
    const int lane = fresh_lane() % 4;
    uint2 fours[DIM / 8];
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const u32 panel = shared.queries(round, group) + i / 8 * QueryLayout::PANEL_BYTES;
      const u32 chunk = swizzled(row_in_work(i % 2) % SLICE, i % 8 / 2 * 2 + lane / 2);
      const float2 bits = load_shared_pair(panel + chunk + lane % 2 * 8);
      fours[i] = {__float_as_uint(bits.x), __float_as_uint(bits.y)};
    }
    const u32 room = shared.extra() + group * SLICE * DIM;
    keep_queries<T>(fours, format.statistics_of(work), logit_scale, room, group);
  }

  __device__ void normalise(const Format& format, const WorkTile& work, const PerRow& inverse) {
    dequantise_rows(acc_o, format.statistics_of(work), inverse);
  }
};

}  // namespace attention

#define FORMAT_PARAMETERS \
  const signed char* k, const __nv_fp8_e4m3* v, const float* key_scales, const float* statistics
#define FORMAT_ARGUMENTS k, v, key_scales, statistics
#include "attention_kernel_sm90.cuh"
