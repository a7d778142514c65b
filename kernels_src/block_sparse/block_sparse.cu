// The 16-bit form of block_sparse_kernel.cuh. K and V are [batch, heads, blocks, rows, DIM], and
// are read in place.
//
// Only a job's first slab is searched for its largest score. The others are weighed against the
// reference as it stands, and their sums show afterwards whether it has to rise. In the rare case
// that fp32 could not hold those weights, the slab is scored again.
#include "block_sparse_group.cuh"

namespace block_sparse {

struct Format {
  static constexpr Cut CUT = Cut::FROM_LAST_ROW;
  static constexpr int PANELS = DIM / ROW_ELEMENTS, PANEL_BYTES = KEYS * ROW_BYTES;
  static constexpr int KEY_BYTES = PANELS * PANEL_BYTES, VALUE_BYTES = KEY_BYTES;

  const Problem& p;
  const jitkern::TensorMap &k_tall, &k_short, &v_tall, &v_short;

  __device__ static void load(const Copy& copy, const jitkern::TensorMap& map) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      load_box(copy.buffer + panel * PANEL_BYTES + copy.slot * SHORT * ROW_BYTES, map, copy.landed,
               panel * ROW_ELEMENTS, copy.piece.row, copy.piece.block, copy.head, copy.batch);
    }
  }

  __device__ void load_keys(const Copy& c) const { load(c, c.rows == TALL ? k_tall : k_short); }
  __device__ void load_values(const Copy& c) const { load(c, c.rows == TALL ? v_tall : v_short); }

  __device__ static void write_constants(char*) {}

  struct Math;
};

struct Format::Math : Softmax<DIM> {
  // Bounds on the sum of a thread's weights in one slab: what fp16 holds, and what can be rescaled.
  static constexpr float NARROW_SUM = 0x1p15f, WIDE_SUM = 0x1p100f;

  u32 q[DIM / 4], weights[KEYS / 4];
  float scores[KEYS / 2], scale;
  PerRow added;

  __device__ void load_queries(const Format&, const Job&, const T* rows, i64 stride,
                               const int (&tokens)[2], float logit_scale) {
    load_rows(q, rows, stride, tokens);
    pin(q);
    scale = logit_scale;
  }

  __device__ void start_scores(u32 keys) {
    const Operand k = Operand::at(keys);
    begin_products();
    multiply<T, KEYS, true, false>(scores, q, k);
#pragma unroll
    for (int step = 1; step < DIM / 16; ++step) {
      multiply<T, KEYS, true>(scores, q + 4 * step, k.plus(step / 4 * PANEL_BYTES + step % 4 * 32));
    }
    commit_products();
  }

  __device__ void start_values(u32 values) {
    const Operand v = Operand::at(values, PANEL_BYTES);
    begin_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      multiply<T, DIM>(out, weights + 4 * step, v.plus(step * 16 * ROW_BYTES));
    }
    commit_products();
  }

  __device__ void finish_values() {
    wait_for_products();
    pin(out);
    pin(weights);
  }

  __device__ void take_scores(const Slab& slab) {
    pin(scores);
    if (!slab.masked()) return;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int row = slab.step().pieces[slot].row + 2 * int(threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row + i / 4 * 8 + i % 2 < 0) scores[8 * slot + i] = minus_infinity();
      }
    }
  }

  __device__ void exponentiate(float factor) {
#pragma unroll
    for (int i = 0; i < KEYS / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], factor, -reference[row_of(i)]));
    }
    add_rows(scores, added);
    pin(scores);
  }

  __device__ void keep_weights() {
    sum[0] += added[0], sum[1] += added[1];
    pack_all<T>(scores, weights);
  }

  __device__ void weigh_first(const Slab& slab) {
    start_scores(slab.landed_keys());
    wait_for_products();
    take_scores(slab);
    PerRow top, shrink;
    float factor = scale;
    if (outgrown(scores, scale, top)) {
      raise_reference(top, shrink);
      shrink_out(shrink);
      factor = scale_if_huge(scores, scale, top);
    }
    exponentiate(factor);
    keep_weights();
  }

  __device__ void start_next(const Slab& previous, const Slab& slab) {
    pin(out);
    start_scores(slab.landed_keys());
    start_values(previous.landed_values());
  }

  // A NaN passes no bound, since a second try would not mend it.
  __device__ bool any_row_passes(int group, float bound) const {
    const auto passes = [&](int r) {
      return added[r] > (fabsf(reference[r]) > HUGE_LOGIT ? -1 : bound);
    };
    return any_in_group(group, passes(0) | passes(1));
  }

  // False if the slab has to be scored again.
  __device__ bool weigh_next(const Slab&, const Slab& slab, int group) {
    wait_for_products<1>();
    take_scores(slab);
    exponentiate(scale);
    // The vote also keeps ptxas from moving the wait in front of the exponentials.
    const bool has_grown = any_row_passes(group, NARROW_SUM);
    finish_values();
    if (has_grown) {
      if (any_row_passes(group, WIDE_SUM)) return false;
      PerRow shrink;
      raise_reference({reference[0] + __log2f(added[0]), reference[1] + __log2f(added[1])}, shrink);
      shrink_out(shrink);
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) scores[i] *= shrink[row_of(i)];
      added[0] *= shrink[0], added[1] *= shrink[1];
    }
    keep_weights();
    return true;
  }

  __device__ void add_last_values(const Slab& slab) {
    pin(out);
    start_values(slab.landed_values());
    finish_values();
  }

  __device__ float logit_base(int row) const { return reference[row]; }

  __device__ void normalise(const Format&, const Job&, const PerRow& inverse) {
    shrink_out(inverse);
  }
};

}  // namespace block_sparse

#define MAP const __grid_constant__ jitkern::TensorMap
#define FORMAT_PARAMETERS MAP k_tall, MAP k_short, MAP v_tall, MAP v_short
#define FORMAT_ARGUMENTS k_tall, k_short, v_tall, v_short
#include "block_sparse_kernel.cuh"
