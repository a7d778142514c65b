// The steps of hopper_math_16bit.cuh in 8 bits, on keys and values from block_quantise.py.
//
// A KV tile's weights go to E4M3 relative to the KV tile's own largest, so that a row's one great
// weight cannot flush the rest of the row to zero. The tensor cores add E4M3 products with few
// bits, so each KV tile's product starts from zero, 64 channels at a time, and joins an fp32 sum.
//
// A KV tile's keys are followed by their scales. Its `extra` is what `write_constants` wrote, and
// its `empty_sign` is negative for a slot of 16 keys that holds none.
#pragma once

#include "hopper_wgmma.cuh"
#include "warp_8bit.cuh"

#ifndef SCHED
#define SCHED 1
#endif
#ifndef BIAS
#define BIAS 0
#endif
#ifndef QSMEM
#define QSMEM 0
#endif
#ifndef DEFER
#define DEFER 0
#endif
#ifndef WIDE
#define WIDE 0
#endif

namespace hopper {

constexpr int CONSTANT_BYTES = 256;

__device__ inline void write_constants(char* constants) {
  constexpr char E4M3_QUARTER = 0x28;
  if (threadIdx.x < CONSTANT_BYTES) constants[threadIdx.x] = threadIdx.x < 128 ? E4M3_QUARTER : -1;
}

template <int Dim, int Keys> struct Math8bit : Softmax<Dim> {
  using Base = Softmax<Dim>;
  using Base::acc_o, Base::row_max, Base::row_sum, Base::row_of;
  using PerRow = typename Base::PerRow;

  static constexpr float TOP_WEIGHT_LOG = 8;  // E4M3 reaches 448
  static constexpr int COLUMNS = WIDE ? Dim : 64;
  static constexpr int PV_GEMMS = Dim / COLUMNS, SLOT = 16, RUN = 64, SCALES_AT = Keys * Dim;
  static constexpr int DOT_BIAS = BIAS ? 32 * 255 * 255 : 0;

  u32 q[Dim / 8], dots[Keys / 2], weights[Keys / 8], q_at;
  float tile_o[COLUMNS / 2] = {}, tile_sum[4] = {};
  PerRow scale, centre_logit;
  PerRow weight_scale = {};  // of one unit of `weights`, against the row max
  PerRow late_scale = {};

  template <class KvTile> __device__ void start_qk(const KvTile& kv) {
    const auto k = CoreDescriptor<128, 8 * Dim>::at(kv.wait_keys());
    const auto a = CoreDescriptor<128, 8 * Dim>::at(q_at);
    const u64 ones = CoreDescriptor<0, 0>::at(kv.extra + 128).bits(0, 0);
    forget(dots);
    wgmma_fence();
#if BIAS
    wgmma_uint8(dots, ones, ones);
#endif
    if (QSMEM) wgmma_int8<BIAS>(dots, a.bits(0, 0), k.bits(0, 0));
    else wgmma_int8<BIAS>(dots, q, k.bits(0, 0));
#pragma unroll
    for (int step = 1; step < Dim / 32; ++step) {
      if (QSMEM) wgmma_int8<true>(dots, a.bits(2 * step, 0), k.bits(2 * step, 0));
      else wgmma_int8<true>(dots, q + 4 * step, k.bits(2 * step, 0));
    }
    wgmma_commit();
  }

  // The last product also sums the weights as they were rounded, a quarter in each lane of a row.
  template <class KvTile> __device__ void start_pv(const KvTile& kv, int index) {
    const auto v = CoreDescriptor<SLOT * Dim, 128>::at(kv.values);
    const auto quarters = CoreDescriptor<0, 0>::at(kv.extra);
    forget(tile_o);
    forget(tile_sum);
    wgmma_fence();
    wgmma_e4m3<false>(tile_o, weights, v.bits(0, 8 * index));
#pragma unroll
    for (int step = 1; step < Keys / 32; ++step) {
      wgmma_e4m3<true>(tile_o, weights + 4 * step, v.bits(2 * step, 8 * index));
    }
#ifndef NOSUM
    if (index == PV_GEMMS - 1) {
      wgmma_e4m3<false>(tile_sum, weights, quarters.bits(0, 0));
#pragma unroll
      for (int step = 1; step < Keys / 32; ++step) {
        wgmma_e4m3<true>(tile_sum, weights + 4 * step, quarters.bits(0, 0));
      }
    }
#endif
    wgmma_commit();
  }

  // Waits for all but `Pending` later commits.
  template <int Pending> __device__ void finish_pv() {
    wgmma_wait<Pending>();
    fence_operand(tile_o);
    fence_operand(tile_sum);
    fence_operand(weights);
  }

  __device__ void add_pv(int index, const PerRow& unit) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) {
      acc_o[32 * index + i] = fmaf(tile_o[i], unit[row_of(i)], acc_o[32 * index + i]);
    }
    if (index == PV_GEMMS - 1) {
      row_sum[0] = fmaf(tile_sum[0], unit[0], row_sum[0]);
      row_sum[1] = fmaf(tile_sum[2], unit[1], row_sum[1]);
    }
    fence_operand(acc_o);
    fence_operand(row_sum);
  }

  // Two runs of keys, each with one scale. Their largest dots are found as integers, in threes.
  //
  // Exponentials would take longer than the products, so there are none. An E4M3 byte is within a
  // step of 8 log2(value) + 56, and taking that line for it adds under a tenth to the error.
  struct WholeScores {
    // A little under 56, which makes the line's errors average zero.
    static constexpr float BYTE_OF_ONE = 55.55f;
    // Past 2^14, rounding the top logit would move the weights. Such a row is scaled by less, which
    // is harmless: INT8 has already moved its logits by tens.
    static constexpr u32 LARGE_LOGIT_LOG = 14;

    const u32 (&dots)[Keys / 2];
    PerRow slopes[2], offsets[2];  // from a run's dot to a byte

    template <class KvTile>
    __device__ WholeScores(const Math8bit& math, const KvTile& kv, PerRow& tile_max)
        : dots(math.dots) {
      const auto unit_of = [&](int run) {
        return __int_as_float(load_shared(kv.keys + SCALES_AT + 4 * RUN * run).x);
      };
      const float units[2] = {unit_of(0), unit_of(1)};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float best = max_in_quad(fmaxf(top_dot(0, r) * units[0], top_dot(1, r) * units[1]));
        tile_max[r] = __fmul_rn(best, math.scale[r]);
        // A quotient to within an eighth, with none of a division's latency.
        const u32 size = __float_as_uint(BIAS ? fmaxf(units[0], units[1]) : fabsf(best) + 1e-30f);
        const float limit = __int_as_float((254 + (BIAS ? -2 : LARGE_LOGIT_LOG) << 23) - size);
        const float scale = limit < math.scale[r] ? limit : math.scale[r];
        const float slope = 8 * BYTE_STEP * scale;
        const float offset = fmaf(-best, slope, (8 * TOP_WEIGHT_LOG + BYTE_OF_ONE) * BYTE_STEP);
#pragma unroll
        for (int run = 0; run < 2; ++run) {
          slopes[run][r] = slope * units[run];
          offsets[run][r] = BIAS ? fmaf(slopes[run][r], -DOT_BIAS, offset) : offset;
          if (BIAS) slopes[run][r] = slopes[run][r] * 0x1p100f * 0x1p49f;
        }
      }
    }

    __device__ int top_dot(int run, int r) const {
      const u32* pairs = dots + 32 * run + 2 * r;
      int most = max(int(pairs[0]), int(pairs[1]));
#pragma unroll
      for (int i = 4; i < 32; i += 4) most = __vimax3_s32(most, pairs[i], pairs[i + 1]);
      return most - DOT_BIAS;
    }

    __device__ u32 two_weights(int first) const {
      const auto line = [&](int i) {
        const float dot = BIAS ? __int_as_float(dots[i]) : float(int(dots[i]));
        return fmaf(dot, slopes[i / 32][row_of(i)], offsets[i / 32][row_of(i)]);
      };
      u32 pair;
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(line(first + 1)), "f"(line(first)));
      return pair;
    }
    __device__ static u32 join(u32 low, u32 high) { return __byte_perm(low, high, 0x6420); }
  };

  // Any keys, with padding among them. Of a slot's 16 keys, a lane scores four neighbours.
  struct MaskedScores {
    float scores[Keys / 2];
    PerRow best, scale;

    template <class KvTile>
    __device__ MaskedScores(const Math8bit& math, const KvTile& kv, PerRow& tile_max)
        : scale{math.scale[0], math.scale[1]} {
#pragma unroll
      for (int slot = 0; slot < Keys / SLOT; ++slot) {
        const uint4 bits = load_shared(kv.keys + SCALES_AT + 64 * slot + fresh_lane() % 4 * 16);
        const u32 key_scales[4] = {bits.x, bits.y, bits.z, bits.w};
        const int empty = kv.empty_sign(slot);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int key_scale = key_scales[i / 4 * 2 + i % 2];
          const float score = int(math.dots[8 * slot + i] - DOT_BIAS) * __int_as_float(key_scale);
          scores[8 * slot + i] = (key_scale | empty) < 0 ? minus_infinity() : score;
        }
      }
      if (kv.masked()) kv.template mask<4>(scores, scale);
      Base::find_tile_max(scores, best);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        best[r] = max_in_quad(best[r]);
        tile_max[r] = __fmul_rn(best[r], scale[r]);
        best[r] = fmaxf(best[r], -1e38f);
      }
    }

    __device__ u32 two_weights(int first) const {
      const auto weight = [&](int i) {
        return fast_exp2(fmaf(scores[i] - best[row_of(i)], scale[row_of(i)], TOP_WEIGHT_LOG));
      };
      return pack_e4m3(weight(first), weight(first + 1), 0, 0);
    }
    __device__ static u32 join(u32 low, u32 high) { return __byte_perm(low, high, 0x5410); }
  };

  // With `Adds`, a product of the KV tile before is under way.
  template <class Scores, bool Adds, class KvTile>
  __device__ void softmax(const KvTile& previous, const KvTile& kv) {
    PerRow tile_max;
    const Scores scores(*this, kv, tile_max);
    const float excess = fmaxf(tile_max[0] - row_max[0], tile_max[1] - row_max[1]);
    if (__any_sync(ALL_LANES, excess > Base::RESCALE_THRESHOLD)) {
      PerRow rescale;
      this->update_row_max(tile_max, rescale);
      this->rescale_o(rescale);
      weight_scale[0] *= rescale[0], weight_scale[1] *= rescale[1];
    }
    if constexpr (Adds && SCHED == 1) {
      finish_pv<0>();
      add_pv(PV_GEMMS - 1, weight_scale);
    }
    if constexpr (Adds && SCHED == 2 && PV_GEMMS == 2) {
      finish_pv<0>();
      add_pv(0, weight_scale);
      start_pv(previous, 1);
    }
    u32 pairs[Keys / 4];
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) pairs[i] = scores.two_weights(2 * i);
    if constexpr (Adds && SCHED == 2) {
      fence_operand(pairs);
#ifdef VOTE
      if (__any_sync(ALL_LANES, pairs[Keys / 4 - 1] == 0x12345678 + kv.extra)) __nanosleep(1);
#endif
      finish_pv<0>();
      if (DEFER) late_scale[0] = weight_scale[0], late_scale[1] = weight_scale[1];
      else add_pv(PV_GEMMS - 1, weight_scale);
    }
#pragma unroll
    for (int i = 0; i < Keys / 8; ++i) {
      weights[i] = Scores::join(pairs[i / 2 * 4 + i % 2], pairs[i / 2 * 4 + i % 2 + 2]);
    }
    fence_operand(weights);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weight_scale[r] = fast_exp2(tile_max[r] - row_max[r] - TOP_WEIGHT_LOG);
    }
  }

  template <class KvTile> __device__ void softmax_first(const KvTile& kv) {
    start_qk(kv);
    wgmma_wait();
    fence_operand(dots);
    softmax<MaskedScores, false>(kv, kv);
    kv.wait_values();
  }

  template <class KvTile> __device__ void start_next(const KvTile& previous, const KvTile& kv) {
    if constexpr (SCHED == 1) {
      if constexpr (PV_GEMMS == 2) start_pv(previous, 0);
      start_qk(kv);
    } else if constexpr (SCHED == 2) {
      start_qk(kv);
      if (DEFER) fence_operand(tile_o), add_pv(PV_GEMMS - 1, late_scale);
      start_pv(previous, 0);
    } else {
      gemm_last_pv(previous);
      start_qk(kv);
    }
    kv.wait_values();  // here, the wait costs nothing
  }

  template <class KvTile> __device__ bool softmax_next(const KvTile& previous, const KvTile& kv, int) {
    if constexpr (SCHED == 1) {
      if constexpr (PV_GEMMS == 2) {
        finish_pv<1>();
        add_pv(0, weight_scale);
      }
      start_pv(previous, PV_GEMMS - 1);
    }
    wgmma_wait<SCHED != 3>();
    fence_operand(dots);
    kv.masked() ? softmax<MaskedScores, true>(previous, kv) : softmax<WholeScores, true>(previous, kv);
    return true;
  }

  template <class KvTile> __device__ void gemm_last_pv(const KvTile& kv) {
    if constexpr (DEFER) add_pv(PV_GEMMS - 1, late_scale);
#pragma unroll
    for (int index = 0; index < PV_GEMMS; ++index) {
      start_pv(kv, index);
      finish_pv<0>();
      add_pv(index, weight_scale);
    }
  }

  __device__ float logit_base(int row) const { return row_max[row] + centre_logit[row]; }
};

}  // namespace hopper
