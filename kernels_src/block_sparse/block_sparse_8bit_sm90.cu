// The 8-bit form of block_sparse_kernel_sm90.cuh, on keys and values from block_quantise.py.
//
// Each query goes to INT8 with a scale of its own. A KV tile's weights go to E4M3 relative to the
// KV tile's own largest, so that a row's one great weight cannot flush the rest of the row to zero.
// The tensor cores add E4M3 products with few bits, so each KV tile's product starts from zero, 64
// channels at a time, and joins an fp32 sum.
#include "block_sparse_consumer_sm90.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_FIRST_ROW;
  static constexpr int VALUE_BYTES = KEYS * DIM, KEY_BYTES = VALUE_BYTES + KEYS * sizeof(float);
  static constexpr int KEY_BUFFERS = 7, VALUE_BUFFERS = DIM == 64 ? 7 : 6;
  static constexpr int EXTRA_BYTES = 256;  // for an operand that never changes
  enum Statistic { KEY_CENTRE, VALUE_CENTRE, VALUE_SCALE, SAMPLED_SCALE, STATISTICS };

  const Problem& p;
  const void *k, *v;
  const float *key_scales, *statistics;

  __device__ u64 sequence(int batch, int head) const { return u32(batch * p.key_heads + head); }

  __device__ const float* statistic(const WorkTile& work, Statistic which) const {
    return statistics + (sequence(work.batch, work.key_head) * STATISTICS + which) * DIM;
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

  __device__ static void write_constants(char* constants) {
    constexpr char E4M3_QUARTER = 0x28;
    if (threadIdx.x < EXTRA_BYTES) constants[threadIdx.x] = E4M3_QUARTER;
  }

  struct Math;
};

struct Format::Math : Softmax<DIM> {
  static constexpr float TOP_WEIGHT_LOG = 8;  // E4M3 reaches 448
  static constexpr int PV_GEMMS = DIM / 64;

  u32 q[DIM / 8], dots[KEYS / 2], weights[KEYS / 8];
  float tile_o[32], tile_sum[4];
  PerRow scale, centre_logit;
  PerRow weight_scale = {};  // of one unit of `weights`, against the row max

  __device__ void load_queries(const Format& format, const WorkTile& work, const T* rows,
                               i64 stride, const int (&tokens)[2], float logit_scale) {
    const int lane = threadIdx.x % 4;
    const float4* centre = reinterpret_cast<const float4*>(format.statistic(work, KEY_CENTRE));
    uint2 fours[DIM / 8];
#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const uint2* row = reinterpret_cast<const uint2*>(rows + tokens[i % 2] * stride);
      fours[i] = tokens[i % 2] < 0 ? uint2{} : __ldcs(row + i / 2 * 4 + lane);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float4 x[DIM / 16];
      float peak = 1e-30f, dot = 0;
#pragma unroll
      for (int i = 0; i < DIM / 16; ++i) {
        const float2 low = unpack<T>(fours[2 * i + r].x), high = unpack<T>(fours[2 * i + r].y);
        const float4 c = __ldg(centre + 4 * i + lane);
        x[i] = {low.x, low.y, high.x, high.y};
        peak = fmaxf(fmaxf(peak, fmaxf(fabsf(low.x), fabsf(low.y))),
                     fmaxf(fabsf(high.x), fabsf(high.y)));
        dot += low.x * c.x + low.y * c.y + high.x * c.z + high.y * c.w;
      }
      peak = max_in_quad(peak), dot = sum_in_quad(dot);
      const float to_steps = __fdividef(127, peak);
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      const auto rounded = [&](float x) { return __float_as_uint(fmaf(x, to_steps, 0x1.8p23f)); };
#pragma unroll
      for (int i = 0; i < DIM / 16; ++i) {
        q[2 * i + r] = __byte_perm(__byte_perm(rounded(x[i].x), rounded(x[i].y), 0x40),
                                   __byte_perm(rounded(x[i].z), rounded(x[i].w), 0x40), 0x5410);
      }
      // Integers would hide a NaN in Q, so it travels in the scale.
      scale[r] = fmaxf(peak * logit_scale * (1.f / 127), 1e-37f) + 0 * dot;
      centre_logit[r] = dot * logit_scale;
    }
    fence_operand(q);
  }

  __device__ void start_qk(u32 keys) {
    const auto k = CoreDescriptor<128, 8 * DIM>::at(keys);
    forget(dots);
    wgmma_fence();
    wgmma_int8<false>(dots, q, k.bits(0, 0));
#pragma unroll
    for (int step = 1; step < DIM / 32; ++step) {
      wgmma_int8<true>(dots, q + 4 * step, k.bits(2 * step, 0));
    }
    wgmma_commit();
  }

  // The last product also sums the weights as they were rounded, a quarter in each lane of a row.
  __device__ void start_pv(const KvTile& kv, int index) {
    const auto v = CoreDescriptor<SHORT * DIM, 128>::at(kv.values);
    const auto quarters = CoreDescriptor<128, 128>::at(kv.extra);
    forget(tile_o);
    forget(tile_sum);
    wgmma_fence();
    wgmma_e4m3<false>(tile_o, weights, v.bits(0, 8 * index));
#pragma unroll
    for (int step = 1; step < KEYS / 32; ++step) {
      wgmma_e4m3<true>(tile_o, weights + 4 * step, v.bits(2 * step, 8 * index));
    }
    if (index == PV_GEMMS - 1) {
      wgmma_e4m3<false>(tile_sum, weights, quarters.bits(0, 0));
#pragma unroll
      for (int step = 1; step < KEYS / 32; ++step) {
        wgmma_e4m3<true>(tile_sum, weights + 4 * step, quarters.bits(0, 0));
      }
    }
    wgmma_commit();
  }

  // Waits for all but `Pending` later commits.
  template <int Pending> __device__ void add_pv(int index) {
    wgmma_wait<Pending>();
    fence_operand(tile_o);
    fence_operand(weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      acc_o[32 * index + i] = fmaf(tile_o[i], weight_scale[row_of(i)], acc_o[32 * index + i]);
    }
    fence_operand(acc_o);
    if (index == PV_GEMMS - 1) {
      fence_operand(tile_sum);
      row_sum[0] = fmaf(tile_sum[0], weight_scale[0], row_sum[0]);
      row_sum[1] = fmaf(tile_sum[2], weight_scale[1], row_sum[1]);
    }
  }

  // Two tall pieces, each with one scale. Their largest dots are found as integers, in threes.
  //
  // Exponentials would take longer than the products, so there are none. An E4M3 byte is within a
  // step of 8 log2(value) + 56, and taking that line for it adds under a tenth to the error.
  struct WholeScores {
    // A little under 56, which makes the line's errors average zero.
    static constexpr float BYTE_OF_ONE = 55.55f;
    // Past 2^14, rounding the top logit would move the weights. Such a row is scaled by less, which
    // is harmless: INT8 has already moved its logits by tens.
    static constexpr u32 LARGE_LOGIT_LOG = 14;

    const u32 (&dots)[KEYS / 2];
    PerRow slopes[2], offset;  // from a piece's dot to a byte

    __device__ WholeScores(const Math& math, const KvTile& kv, PerRow& tile_max) : dots(math.dots) {
      const auto unit_of = [&](int piece) {
        return __int_as_float(load_shared(kv.keys + VALUE_BYTES + 4 * TALL * piece).x);
      };
      const float units[2] = {unit_of(0), unit_of(1)};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float best = max_in_quad(fmaxf(top_dot(0, r) * units[0], top_dot(1, r) * units[1]));
        tile_max[r] = __fmul_rn(best, math.scale[r]);
        // A quotient to within an eighth, with none of a division's latency.
        const u32 size = __float_as_uint(fabsf(best) + 1e-30f);
        const float limit = __int_as_float((254 + LARGE_LOGIT_LOG << 23) - size);
        const float scale = limit < math.scale[r] ? limit : math.scale[r];
        const float slope = 8 * BYTE_STEP * scale;
        slopes[0][r] = slope * units[0], slopes[1][r] = slope * units[1];
        offset[r] = fmaf(-best, slope, (8 * TOP_WEIGHT_LOG + BYTE_OF_ONE) * BYTE_STEP);
      }
    }

    __device__ int top_dot(int piece, int r) const {
      const u32* pairs = dots + 32 * piece + 2 * r;
      int most = max(int(pairs[0]), int(pairs[1]));
#pragma unroll
      for (int i = 4; i < 32; i += 4) most = __vimax3_s32(most, pairs[i], pairs[i + 1]);
      return most;
    }

    __device__ u32 four_weights(int first, int r) const {
      const auto line = [&](int i) { return fmaf(int(dots[i]), slopes[first / 32][r], offset[r]); };
      return pack_bytes(line(first), line(first + 1), line(first + 4), line(first + 5));
    }
  };

  // Any pieces, with padding among them. Of a slot's 16 keys, a lane scores four neighbours.
  struct MaskedScores {
    float scores[KEYS / 2];
    PerRow best;
    const PerRow& scale;

    __device__ MaskedScores(const Math& math, const KvTile& kv, PerRow& tile_max)
        : scale(math.scale) {
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot) {
        const uint4 bits = load_shared(kv.keys + VALUE_BYTES + 64 * slot + fresh_lane() % 4 * 16);
        const u32 key_scales[4] = {bits.x, bits.y, bits.z, bits.w};
        const int empty = kv.masked() ? kv.step().pieces[slot].row : 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int key_scale = key_scales[i / 4 * 2 + i % 2];
          const float score = int(math.dots[8 * slot + i]) * __int_as_float(key_scale);
          scores[8 * slot + i] = (key_scale | empty) < 0 ? minus_infinity() : score;
        }
      }
      find_tile_max(scores, best);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        best[r] = max_in_quad(best[r]);
        tile_max[r] = __fmul_rn(best[r], scale[r]);
        best[r] = fmaxf(best[r], -1e38f);
      }
    }

    __device__ u32 four_weights(int first, int r) const {
      const auto weight = [&](int i) {
        return fast_exp2(fmaf(scores[i] - best[r], scale[r], TOP_WEIGHT_LOG));
      };
      return pack_e4m3(weight(first), weight(first + 1), weight(first + 4), weight(first + 5));
    }
  };

  // With `Adds`, the last product of the KV tile before is under way.
  template <class Scores, bool Adds> __device__ void softmax(const KvTile& kv) {
    PerRow tile_max;
    const Scores scores(*this, kv, tile_max);
    const float excess = fmaxf(tile_max[0] - row_max[0], tile_max[1] - row_max[1]);
    if (__any_sync(ALL_LANES, excess > RESCALE_THRESHOLD)) {
      PerRow rescale;
      update_row_max(tile_max, rescale);
      rescale_o(rescale);
      weight_scale[0] *= rescale[0], weight_scale[1] *= rescale[1];
    }
    if constexpr (Adds) add_pv<0>(PV_GEMMS - 1);
#pragma unroll
    for (int i = 0; i < KEYS / 8; ++i) {
      weights[i] = scores.four_weights(i / 2 * 8 + i % 2 * 2, i % 2);
    }
    fence_operand(weights);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weight_scale[r] = fast_exp2(tile_max[r] - row_max[r] - TOP_WEIGHT_LOG);
    }
  }

  __device__ void softmax_first(const KvTile& kv) {
    start_qk(kv.wait_keys());
    wgmma_wait();
    fence_operand(dots);
    softmax<MaskedScores, false>(kv);
    kv.wait_values();
  }

  __device__ void start_next(const KvTile& previous, const KvTile& kv) {
    if constexpr (PV_GEMMS == 2) start_pv(previous, 0);
    start_qk(kv.wait_keys());
    kv.wait_values();  // here, the wait costs nothing
  }

  __device__ bool softmax_next(const KvTile& previous, const KvTile& kv, int) {
    if constexpr (PV_GEMMS == 2) add_pv<1>(0);
    start_pv(previous, PV_GEMMS - 1);
    wgmma_wait<1>();
    fence_operand(dots);
    kv.masked() ? softmax<MaskedScores, true>(kv) : softmax<WholeScores, true>(kv);
    return true;
  }

  __device__ void gemm_last_pv(const KvTile& kv) {
#pragma unroll
    for (int index = 0; index < PV_GEMMS; ++index) {
      start_pv(kv, index);
      add_pv<0>(index);
    }
  }

  __device__ float logit_base(int row) const { return row_max[row] + centre_logit[row]; }

  __device__ void normalise(const Format& format, const WorkTile& work, const PerRow& inverse) {
    const auto pair = [&](Statistic which, int i) {
      const float2* pairs = reinterpret_cast<const float2*>(format.statistic(work, which));
      return __ldg(pairs + i / 4 * 4 + threadIdx.x % 4);
    };
#pragma unroll
    for (int i = 0; i < DIM / 2; i += 2) {
      const float2 step = pair(VALUE_SCALE, i), centre = pair(VALUE_CENTRE, i);
      const float share = inverse[row_of(i)];
      acc_o[i] = share == 0 ? 0 : fmaf(acc_o[i] * share, step.x, centre.x);
      acc_o[i + 1] = share == 0 ? 0 : fmaf(acc_o[i + 1] * share, step.y, centre.y);
    }
  }
};

}  // namespace block_sparse

#define FORMAT_PARAMETERS \
  const signed char* k, const __nv_fp8_e4m3* v, const float* key_scales, const float* statistics
#define FORMAT_ARGUMENTS k, v, key_scales, statistics
#include "block_sparse_kernel_sm90.cuh"
