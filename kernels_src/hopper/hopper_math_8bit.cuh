// The steps of hopper_math_16bit.cuh in 8 bits, on keys and values from block_quantise.py.
//
// A KV tile's weights go to E4M3 relative to the KV tile's own largest, so that a row's one great
// weight cannot flush the rest of the row to zero. The tensor cores add E4M3 products with few
// bits, so each KV tile's product starts from zero, and joins an fp32 sum.
//
// A KV tile's keys are followed by their scales. Its `empty_sign` is negative for a slot of 16 keys
// that holds none.
#pragma once

#include "hopper_wgmma.cuh"
#include "warp_8bit.cuh"

namespace hopper {

// In shared memory, each slot of 16 values has eight more channels, which always hold a quarter.
// So P V also sums the weights as they were rounded, a quarter in each lane of a row.
template <int Dim> struct ValueSlot {
  static constexpr int KEYS = 16, LOADED_BYTES = KEYS * Dim, BYTES = KEYS * (Dim + 8);

  __device__ static void load(u32 to, const void* from, int keys, Barrier landed) {
    for (int slot = 0; slot < keys / KEYS; ++slot) {
      const char* const values = static_cast<const char*>(from) + slot * LOADED_BYTES;
      tma_load_bytes(to + slot * BYTES, values, LOADED_BYTES, landed);
    }
  }

  __device__ static void write_quarters(char* slots, int count) {
    constexpr u32 QUARTERS = 0x28282828;
    for (int i = threadIdx.x; i < 8 * count; i += JITKERN_THREADS) {
      uint4* const extra = reinterpret_cast<uint4*>(slots + i / 8 * BYTES + LOADED_BYTES);
      extra[i % 8] = {QUARTERS, QUARTERS, QUARTERS, QUARTERS};
    }
  }
};

// How P V hides behind the next KV tile's softmax, from the most registers to the fewest.
enum class Schedule {
  WHOLE,   // in one product
  HALVES,  // 64 channels at a time
  SERIAL,  // not at all, so that a third warpgroup fits and fills the gaps
};

template <int Dim, int Keys, Schedule SCHEDULE> struct Math8bit : Softmax<Dim> {
  using Base = Softmax<Dim>;
  using Base::acc_o, Base::row_max, Base::row_sum, Base::row_of;
  using PerRow = typename Base::PerRow;
  using Slot = ValueSlot<Dim>;
  using Rows = CoreDescriptor<128, 8 * Dim>;  // of queries or keys

  static constexpr float TOP_WEIGHT_LOG = 8;  // E4M3 reaches 448
  static constexpr bool OVERLAPS = SCHEDULE != Schedule::SERIAL;
  static constexpr int COLUMNS = SCHEDULE == Schedule::WHOLE ? Dim : 64;
  static constexpr int LAST_PV = Dim / COLUMNS - 1, RUN = 64, SCALES_AT = Keys * Dim;

  u32 dots[Keys / 2], weights[Keys / 8], queries;
  float tile_o[COLUMNS / 2 + 4];
  PerRow scale, centre_logit;
  PerRow weight_scale = {};  // of one unit of `weights`, against the row max

  // Quantises the queries into the 64 * Dim bytes from `to` on, since registers have no room.
  template <class Element>
  __device__ void keep_queries(const uint2 (&fours)[Dim / 8], const float* statistics,
                               float logit_scale, u32 to, int group) {
    u32 q[Dim / 8];
    quantise_queries<Element>(fours, statistics, logit_scale, q, scale, centre_logit);
    queries = to;
    const u32 own = to + threadIdx.x / 32 % 4 * 16 * Dim + fresh_lane() * 4;
#pragma unroll
    for (int i = 0; i < Dim / 8; ++i) store_shared(own + i % 2 * 8 * Dim + i / 2 * 128, q[i]);
    fence_async_proxy();
    sync_group(group);
  }

  __device__ void start_qk(u32 keys) {
    const Rows q = Rows::at(queries), k = Rows::at(keys);
    forget(dots);
    wgmma_fence();
    wgmma_int8<false>(dots, q.bits(0, 0), k.bits(0, 0));
#pragma unroll
    for (int step = 1; step < Dim / 32; ++step) {
      wgmma_int8<true>(dots, q.bits(2 * step, 0), k.bits(2 * step, 0));
    }
    wgmma_commit();
  }

  template <int Index> __device__ void start_pv(u32 values) {
    constexpr int N = Index == LAST_PV ? COLUMNS + 8 : COLUMNS;
    const auto v = CoreDescriptor<Slot::BYTES, 128>::at(values);
    forget(tile_o);
    wgmma_fence();
    wgmma_e4m3<N, false>(tile_o, weights, v.bits(0, 8 * Index));
#pragma unroll
    for (int step = 1; step < Keys / 32; ++step) {
      wgmma_e4m3<N, true>(tile_o, weights + 4 * step, v.bits(2 * step, 8 * Index));
    }
    wgmma_commit();
  }

  // Waits for all but `Pending` later commits.
  template <int Index, int Pending = 0> __device__ void add_pv() {
    wgmma_wait<Pending>();
    fence_operand(tile_o);
    fence_operand(weights);
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) {
      acc_o[32 * Index + i] = fmaf(tile_o[i], weight_scale[row_of(i)], acc_o[32 * Index + i]);
    }
    fence_operand(acc_o);
    if constexpr (Index == LAST_PV) {
      row_sum[0] = fmaf(tile_o[COLUMNS / 2], weight_scale[0], row_sum[0]);
      row_sum[1] = fmaf(tile_o[COLUMNS / 2 + 2], weight_scale[1], row_sum[1]);
    }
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
    static constexpr int WORDS = 2;  // that four weights take until they are joined

    const u32 (&dots)[Keys / 2];
    PerRow slopes[2], offset;  // from a run's dot to a byte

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
        const u32 size = __float_as_uint(fabsf(best) + 1e-30f);
        const float limit = __int_as_float((254 + LARGE_LOGIT_LOG << 23) - size);
        const float scale = limit < math.scale[r] ? limit : math.scale[r];
        const float slope = 8 * BYTE_STEP * scale;
        slopes[0][r] = slope * units[0], slopes[1][r] = slope * units[1];
        offset[r] = fmaf(-best, slope, (8 * TOP_WEIGHT_LOG + BYTE_OF_ONE) * BYTE_STEP);
      }
    }

    __device__ int top_dot(int run, int r) const {
      const u32* pairs = dots + 32 * run + 2 * r;
      int most = max(int(pairs[0]), int(pairs[1]));
#pragma unroll
      for (int i = 4; i < 32; i += 4) most = __vimax3_s32(most, pairs[i], pairs[i + 1]);
      return most;
    }

    __device__ void four_weights(int first, u32* words) const {
      const int r = row_of(first);
      const auto line = [&](int i) { return fmaf(int(dots[i]), slopes[i / 32][r], offset[r]); };
      words[0] = pack_counts(line(first), line(first + 1));
      words[1] = pack_counts(line(first + 4), line(first + 5));
    }

    __device__ static u32 join(const u32* words) { return join_counts(words[0], words[1]); }
  };

  // Any keys, with padding among them. Of a slot's 16 keys, a lane scores four neighbours.
  struct MaskedScores {
    static constexpr int WORDS = 1;

    float scores[Keys / 2];
    PerRow best, scale;

    template <class KvTile>
    __device__ MaskedScores(const Math8bit& math, const KvTile& kv, PerRow& tile_max)
        : scale{math.scale[0], math.scale[1]} {
#pragma unroll
      for (int slot = 0; slot < Keys / Slot::KEYS; ++slot) {
        const uint4 bits = load_shared(kv.keys + SCALES_AT + 64 * slot + fresh_lane() % 4 * 16);
        const u32 key_scales[4] = {bits.x, bits.y, bits.z, bits.w};
        const int empty = kv.empty_sign(slot);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int key_scale = key_scales[i / 4 * 2 + i % 2];
          const float score = int(math.dots[8 * slot + i]) * __int_as_float(key_scale);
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

    __device__ void four_weights(int first, u32* words) const {
      const int r = row_of(first);
      const auto weight = [&](int i) {
        return fast_exp2(fmaf(scores[i] - best[r], scale[r], TOP_WEIGHT_LOG));
      };
      words[0] = pack_e4m3(weight(first), weight(first + 1), weight(first + 4), weight(first + 5));
    }

    __device__ static u32 join(const u32* words) { return words[0]; }
  };

  // With `Adds`, the last product of the KV tile before is under way.
  template <class Scores, bool Adds, class KvTile> __device__ void softmax(const KvTile& kv) {
    PerRow tile_max;
    fence_operand(dots);
    const Scores scores(*this, kv, tile_max);
    u32 words[Keys / 8 * Scores::WORDS];
    const auto weigh = [&] {
#pragma unroll
      for (int i = 0; i < Keys / 8; ++i) {
        scores.four_weights(i / 2 * 8 + i % 2 * 2, words + Scores::WORDS * i);
      }
    };
    // A product in halves leaves no registers for the weights until it is over.
    if constexpr (!LAST_PV) weigh(), fence_operand(words);
    // The vote also keeps ptxas from moving the wait in front of the weights.
    const float excess = fmaxf(tile_max[0] - row_max[0], tile_max[1] - row_max[1]);
    if (__any_sync(ALL_LANES, excess > Base::RESCALE_THRESHOLD)) {
      PerRow rescale;
      this->update_row_max(tile_max, rescale);
      this->rescale_o(rescale);
      weight_scale[0] *= rescale[0], weight_scale[1] *= rescale[1];
    }
    if constexpr (Adds) add_pv<LAST_PV>();
    if constexpr (LAST_PV) weigh();
#pragma unroll
    for (int i = 0; i < Keys / 8; ++i) weights[i] = Scores::join(words + Scores::WORDS * i);
    fence_operand(weights);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weight_scale[r] = fast_exp2(tile_max[r] - row_max[r] - TOP_WEIGHT_LOG);
    }
  }

  template <class KvTile> __device__ void softmax_first(const KvTile& kv) {
    start_qk(kv.wait_keys());
    kv.wait_values();
    wgmma_wait();
    softmax<MaskedScores, false>(kv);
  }

  template <class KvTile> __device__ void start_next(const KvTile& previous, const KvTile& kv) {
    if constexpr (!OVERLAPS) {
      gemm_last_pv(previous);
    } else if constexpr (LAST_PV) {
      start_pv<0>(previous.values);
    }
    start_qk(kv.wait_keys());
    if constexpr (OVERLAPS && !LAST_PV) start_pv<0>(previous.values);
    kv.wait_values();  // here, the wait costs nothing
  }

  template <class KvTile>
  __device__ bool softmax_next(const KvTile& previous, const KvTile& kv, int) {
    if constexpr (OVERLAPS && LAST_PV) {
      add_pv<0, 1>();
      start_pv<1>(previous.values);
    }
    wgmma_wait<OVERLAPS>();
    if (!kv.masked()) {
      softmax<WholeScores, OVERLAPS>(kv);
    } else if constexpr (SCHEDULE == Schedule::WHOLE) {
      add_pv<0>();  // first, since masking needs its registers
      softmax<MaskedScores, false>(kv);
    } else {
      softmax<MaskedScores, OVERLAPS>(kv);
    }
    return true;
  }

  template <class KvTile> __device__ void gemm_last_pv(const KvTile& kv) {
    start_pv<0>(kv.values);
    add_pv<0>();
    if constexpr (LAST_PV) start_pv<1>(kv.values), add_pv<1>();
  }

  __device__ float logit_base(int row) const { return row_max[row] + centre_logit[row]; }
};

}  // namespace hopper
