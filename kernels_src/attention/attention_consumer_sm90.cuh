// A consumer warpgroup's way through its 64 rows of each work tile. `Format::Math` does the matmuls
// and the softmax, as it does for the block-sparse kernel.
#pragma once

#include "attention_pipeline_sm90.cuh"
#include "warp_rows.cuh"

namespace attention {

// Each thread holds parts of two rows.
__device__ inline int row_in_work(int which) {
  return threadIdx.x / 32 * 16 + fresh_lane() / 4 + 8 * which;
}

template <class Format> struct KvTile {
  const Problem& p;
  const Shared<Format>& shared;
  const WorkTile& work;
  u32 position;
  int step;
  bool is_masked;
  u32 keys = shared.keys(position), values = shared.values(position);

  __device__ bool masked() const { return is_masked; }
  __device__ static int empty_sign(int) { return 0; }

  __device__ u32 wait_keys() const {
    shared.key_ring().wait_full(position);
    return keys;
  }

  __device__ u32 wait_values() const {
    shared.value_ring().wait_full(position);
    return values;
  }

  // A lane's keys come in runs of `Run`.
  template <int Run> __device__ void mask(float (&scores)[KEYS / 2], float (&scale)[2]) const {
    const auto key_of = [](int i) { return i / (2 * Run) * 4 * Run + (i / 4 * 2 + i % 2) % Run; };
    const int first = fresh_lane() % 4 * Run;
    if (p.has_mask) {
#pragma unroll
      for (int four = 0; four < KEYS / 2; four += 4) {
        const float2 pair = load_shared_pair(shared.biases(position) + 4 * (first + key_of(four)));
#pragma unroll
        for (int i = four; i < four + 4; ++i) {
          scores[i] = fmaf(scores[i], scale[i / 2 % 2], i % 2 ? pair.y : pair.x);
        }
      }
      scale[0] = scale[1] = 1;
    }
    fence_operand(scores);
    if (p.has_mask) return;
    const int own = p.is_causal ? work.first_row + row_in_work(0) + 1 : p.keys;
    const int before = step * KEYS + first;
    const int seen[2] = {min(own, p.keys) - before, min(own + 8, p.keys) - before};
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      if (key_of(i) >= seen[i / 2 % 2]) scores[i] = minus_infinity();
    }
  }
};

struct Results {
  Strided<T> out;
  float* lse;
  bool has_lse;
};

template <class Format> struct Consumer {
  using Math = typename Format::Math;

  const Problem& p;
  const Format& format;
  const Shared<Format> shared;
  const Results& results;
  const float scale;
  const int group;
  u32 position = 0;  // in the rings
  int step = 0;      // of the work tile

  __device__ KvTile<Format> kv(const WorkTile& work, int back, bool is_masked = false) const {
    return {p, shared, work, position - back, step - back, is_masked};
  }

  // Goes on until step `end`. False if it stopped at a KV tile that must start afresh.
  template <bool Masked> __device__ bool run_ahead(Math& math, const WorkTile& work, int end) {
#pragma unroll 1
    for (; step < end; ++position, ++step) {
      math.start_next(kv(work, 1), kv(work, 0, Masked));
      const bool fits = math.softmax_next(kv(work, 1), kv(work, 0, Masked), group);
      shared.value_ring().release(position - 1);
      if (!fits) return false;
      shared.key_ring().release(position);
    }
    return true;
  }

  __device__ void attend(Math& math, const WorkTile& work, int plain, int steps) {
    math.expect_weights();
    step = 0;
    do {
      math.softmax_first(kv(work, 0, step >= plain));
      shared.key_ring().release(position);
      ++position, ++step;
    } while (!run_ahead<false>(math, work, plain) || !run_ahead<true>(math, work, steps));
    math.gemm_last_pv(kv(work, 1));
    shared.value_ring().release(position - 1);
  }

  __device__ void write(Math& math, const WorkTile& work) const {
    int tokens[2];
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = work.first_row + row_in_work(r);
      const float total = math.checked_sum(r);
      tokens[r] = row < p.queries ? row : -1;
      inverse[r] = total == 0 ? 0 : __fdividef(1, total);
      if (results.has_lse && tokens[r] >= 0 && threadIdx.x % 4 == 0) {
        results.lse[i64(work.batch * p.heads + work.head) * p.queries + row] =
            (math.logit_base(r) + __log2f(total)) * 0.69314718f;
      }
    }
    math.normalise(format, work, inverse);
    u32 rows[DIM / 4];
    pack_all<T>(math.acc_o, rows);
    store_rows(rows, results.out.of(work), results.out.token, tokens, p.head_size);
  }

  __device__ void attend_all() {
#pragma unroll 1
    for (u32 round = 0;; ++round) {
      shared.query_ring().wait_full(round);
      const WorkTile& work = shared.work(round);
      // Through reductions, so that all that follows from them lies in uniform registers.
      const int plain = __reduce_or_sync(ALL_LANES, work.plain);
      const int steps = __reduce_or_sync(ALL_LANES, work.steps);
      if (steps == WorkTile::NO_MORE) return;
      Math math;
      math.load_queries(format, work, shared, round, group, scale);
      __syncwarp();
      if (Format::HOLDS_QUERIES) shared.query_ring().release(round);
      if (steps) attend(math, work, plain, steps);
      if (!Format::HOLDS_QUERIES) shared.query_ring().release(round);
      write(math, work);
    }
  }
};

}  // namespace attention
