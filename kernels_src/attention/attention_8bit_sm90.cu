// The 8-bit form of attention_kernel_sm90.cuh, on keys and values from attention_quantise.py.
#include "attention_consumer_sm90.cuh"
#include "hopper_math_8bit.cuh"

namespace attention {

struct Format {
  static constexpr bool IS_IN_PLACE = false;
  static constexpr int VALUE_BYTES = KEYS * DIM, KEY_BYTES = VALUE_BYTES + KEYS * sizeof(float);
  static constexpr int EXTRA_BYTES = CONSTANT_BYTES + QSMEM * QUERIES * DIM, STAGES = 4;

  const Problem& p;
  const void *k, *v;
  const float *key_scales, *statistics;

  __device__ u64 sequence(const WorkTile& work) const {
    return u32(work.batch * p.key_heads + work.key_head);
  }

  __device__ const float* statistics_of(const WorkTile& work) const {
    return statistics + sequence(work) * STATISTICS * DIM;
  }

  __device__ void load(u32 to, Barrier landed, const WorkTile& work, int tile, const void* tiles,
                       int bytes) const {
    const u64 index = sequence(work) * u32(p.kv_tiles()) + u32(tile);
    tma_load_bytes(to, static_cast<const char*>(tiles) + index * bytes, bytes, landed);
  }

  __device__ void load_keys(u32 to, Barrier landed, const WorkTile& work, int tile) const {
    load(to, landed, work, tile, k, VALUE_BYTES);
    load(to + VALUE_BYTES, landed, work, tile, key_scales, KEY_BYTES - VALUE_BYTES);
  }

  __device__ void load_values(u32 to, Barrier landed, const WorkTile& work, int tile) const {
    load(to, landed, work, tile, v, VALUE_BYTES);
  }

  __device__ static void prefetch_maps() {}
  __device__ static void write_constants(char* constants) { hopper::write_constants(constants); }

  struct Math;
};

struct Format::Math : Math8bit<DIM, KEYS> {
  __device__ void load_queries(const Format& format, const WorkTile& work,
                               const Shared<Format>& shared, float logit_scale, int group) {
    const int lane = fresh_lane() % 4;
    uint2 fours[DIM / 8];
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const u32 panel = shared.queries(group) + i / 8 * QueryLayout::PANEL_BYTES;
      const u32 chunk = swizzled(row_in_work(i % 2) % SLICE, i % 8 / 2 * 2 + lane / 2);
      const float2 bits = load_shared_pair(panel + chunk + lane % 2 * 8);
      fours[i] = {__float_as_uint(bits.x), __float_as_uint(bits.y)};
    }
    quantise_queries<T>(fours, format.statistics_of(work), logit_scale, q, scale, centre_logit);
#if QSMEM
    q_at = shared.extra() + CONSTANT_BYTES + group * 64 * DIM;
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const u32 to = q_at + (threadIdx.x / 32 % 4 * 2 + i % 2) * 8 * DIM + i / 2 * 128 + fresh_lane() * 4;
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(q[i]) : "memory");
    }
    fence_async_proxy();
    sync_group(group);
#endif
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
