// The gradients of block-sparse attention on Hopper, in one launch for Q's and one for K's and V's.
// Neither adds to another block's sums, so they are the same from run to run. Atomic adds to dQ
// would spare two matmuls of seven, but L2 takes longer over those than the tensor cores do.
//
// Each warpgroup keeps a slice of its *own* side, and reads the slices of the *other* side that are
// linked to it (block_backward.py). Own is Q and dO, or with FOR_KEYS it is K and V. `qk` is Q or K,
// and `ov` is dO or V. The other side comes through the forward kernel's planner, as if it were keys
// in blocks of 64. Its ov goes in the ring of keys, because that is the buffer which is freed first.
#include "block_sparse_roles.cuh"
#include "hopper_overlap.cuh"
#include "hopper_rows.cuh"

namespace block_sparse {

constexpr int SUMS = FOR_KEYS ? 2 : 1;  // d(qk), and dV
using Layout = Panels<DIM, KEYS>;
constexpr int HELD_QK = !FOR_KEYS || DIM == 64 ? DIM / 16 : X_SHARED, HELD_OV = !FOR_KEYS || DIM == 64 ? DIM / 16 : 0;
constexpr int IN_SHARED = 2 * Layout::COUNT - HELD_QK / 4 - HELD_OV / 4;

alignas(16) __device__ const float NO_ROWS[SHORT] = {};

// Where a row's lse and delta lie. Those of a slice end on a multiple of 16, as its pieces do.
__device__ inline int shift_for(int size) { return -size & SHORT - 1; }

struct Format {
  static constexpr Cut CUT = Cut::FROM_LAST_ROW;
  static constexpr int KEY_BYTES = Layout::BYTES, VALUE_BYTES = Layout::BYTES;
  static constexpr int KEY_BUFFERS = IN_SHARED == 4 ? 4 : IN_SHARED ? 5 : 7;
  static constexpr int VALUE_BUFFERS = IN_SHARED >= 3 ? 5 : IN_SHARED ? 6 : 7;
  // Each buffer of queries has a note of one float for each row. The groups' own rows follow.
  static constexpr int NOTE_BYTES = FOR_KEYS ? 4 * KEYS : 0, NOTES_BYTES = 16 * NOTE_BYTES;
  static constexpr int EXTRA_BYTES = NOTES_BYTES + GROUPS * IN_SHARED * Layout::PANEL_BYTES;

  const Problem& p;
  const jitkern::TensorMap &qk_tall, &qk_short, &ov_tall, &ov_short;
  const float *lse, *delta;
  u32 base;

  __device__ u32 note(u32 buffer) const {
    return base + Rings<Format>::EXTRA_AT + (buffer - base) / Layout::BYTES * NOTE_BYTES;
  }

  __device__ void load_note(const Copy& copy, const float* rows) const {
    const auto [slice, row] = copy.piece;
    rows += (i64(copy.batch * p.heads + copy.head) * p.key_blocks + slice) * SLICE;
    load_bytes(note(copy.buffer) + 4 * SHORT * copy.slot,
               row > -SHORT ? rows + row + shift_for(row) : NO_ROWS, 4 * copy.rows, copy.landed);
  }

  __device__ void load_keys(const Copy& copy) const {
    copy.in_boxes<Layout>(ov_tall, ov_short);
    if (FOR_KEYS) load_note(copy, delta);
  }

  __device__ void load_values(const Copy& copy) const {
    copy.in_boxes<Layout>(qk_tall, qk_short);
    if (FOR_KEYS) load_note(copy, lse);
  }
};

// An own tensor's 64 rows, which are the left operand of a matmul at each step. The first `Held`
// sixteens of channels stay in registers, and the others in shared memory.
template <int Held> struct Kept {
  u32 held[Held ? 4 * Held : 1], address;

  __device__ void load(const T* rows, i64 stride, const int (&tokens)[2], u32 to, int group) {
    u32 fragments[DIM / 4];
    load_rows(fragments, rows, stride, tokens);
#pragma unroll
    for (int i = 0; i < 4 * Held; ++i) held[i] = fragments[i];
    if (Held) pin(held);
    if (Held == DIM / 16) return;
    const int lane = fresh_lane(), row = threadIdx.x / 32 % 4 * 16 + lane % 16;
    sync_group(group);
#pragma unroll
    for (int step = Held; step < DIM / 16; ++step) {
      const u32 panel = to + (step / 4 - Held / 4) * Layout::PANEL_BYTES;
      store_fragment(panel + swizzled(row, step % 4 * 2 + lane / 16), fragments + 4 * step);
    }
    fence_async_proxy();
    sync_group(group);
    address = to;
  }

  template <bool Add> __device__ void multiply_part(float (&d)[KEYS / 2], int step, Operand b) const {
    const u32 along = (step / 4 - Held / 4) * Layout::PANEL_BYTES + step % 4 * 32;
    if (step < Held) {
      multiply<T, KEYS, true, Add>(d, held + 4 * step, b);
    } else {
      multiply_transposed<T, Add>(d, Operand::at(address).plus(along), b);
    }
  }
};

// One group's matmuls, and the arithmetic between them. Rows are own, and columns the other's.
struct Math {
  static constexpr bool NARROW = FOR_KEYS && X_NARROW;
  Kept<HELD_QK> qk;
  Kept<HELD_OV> ov;
  float sums[SUMS][DIM / 2] = {};
  float weights[KEYS / 2], slopes[KEYS / 2];  // S and then P; dP and then dS
  u32 packed[KEYS / 4];                       // P or dS, for the matmul under way
  float scale, ceiling[2], lse[2], delta[2];

  template <class Own> __device__ static void start_dots(float (&d)[KEYS / 2], Own& own, u32 rows) {
    const auto other = Operand::at(rows);
    forget(d);
    begin_products();
    own.template multiply_part<false>(d, 0, other);
#pragma unroll
    for (int step = 1; step < DIM / 16; ++step) {
      own.template multiply_part<true>(d, step,
                                       other.plus(step / 4 * Layout::PANEL_BYTES + step % 4 * 32));
    }
    commit_products();
  }

  __device__ void start_sum(int which, u32 rows) {
    const auto other = Operand::at(rows, Layout::PANEL_BYTES);
    pin(sums[which]);
    begin_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      multiply<T, DIM>(sums[which], packed + 4 * step, other.plus(step * 16 * Layout::WIDTH));
    }
    commit_products();
  }

  __device__ void finish_sum(int which) {
    wait_for_products();
    pin(sums[which]);
    pin(packed);
  }

  // For elements i and i + 1: their columns' values from a note, or their row's from `own`.
  __device__ static float2 of_queries(int i, u32 note, const float (&own)[2]) {
    if (FOR_KEYS) return load_shared_pair(note + i / 4 * 32 + threadIdx.x % 4 * 8);
    return {own[i / 2 % 2], own[i / 2 % 2]};
  }

  // No weight passes 1, however a huge lse was rounded. Those of own padding are 0.
  __device__ void find_weights(u32 note) {
    pin(weights);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 4) {
      const float2 upper = of_queries(i, note, lse);
      const float2 lower = FOR_KEYS ? upper : of_queries(i + 2, note, lse);
      const float four[4] = {upper.x, upper.y, lower.x, lower.y};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        weights[i + j] = fast_exp2(X_CLAMP ? at_most(fmaf(weights[i + j], scale, -four[j]), ceiling[j / 2]) : fmaf(weights[i + j], scale, -four[j]));
      }
    }
    pin(weights);
  }

  __device__ void find_slopes(u32 note) {
    pin(slopes);
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 4) {
      const float2 upper = of_queries(i, note, delta);
      const float2 lower = FOR_KEYS ? upper : of_queries(i + 2, note, delta);
      const float four[4] = {upper.x, upper.y, lower.x, lower.y};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack<T>(packed[(i + j) / 2]);
        const float weight = !NARROW ? weights[i + j] : j % 2 ? pair.y : pair.x;
        slopes[i + j] = weight * (slopes[i + j] - four[j]);
      }
    }
    pin(slopes);
  }
};

struct Own {
  Strided<const T> qk, ov;
  Strided<T> results[2];
  const T* of_means[2];
  const int *sizes, *block_sizes, *tokens;
  float4* berths;
  int sizes_step, heads, block_size;
  bool has_means, has_tokens;
  float scale;
};

struct Group : Reader<Format> {
  const Problem& p;
  const Own& own;
  const Format& format;

  __device__ i64 sequence(const Job& job) const { return job.batch * p.heads + job.head; }

  __device__ int size_of(const Job& job, int slice) const {
    return slice < p.slices ? __ldg(own.sizes + sequence(job) * own.sizes_step + slice) : 0;
  }

  __device__ void load_own(Math& math, Job job, int slice) const {
    const int size = size_of(job, slice);
    int rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool is_real = row_in_slice(r) < size;
      rows[r] = is_real ? slice * SLICE + row_in_slice(r) : -1;
      math.ceiling[r] = is_real ? 0 : minus_infinity();
      const i64 at = sequence(job) * p.slices * SLICE + rows[r] + shift_for(size);
      math.lse[r] = is_real && !FOR_KEYS ? __ldg(format.lse + at) : 0;
      math.delta[r] = is_real && !FOR_KEYS ? __ldg(format.delta + at) : 0;
    }
    job.head /= p.heads / own.heads;
    const u32 room = rings.extra() + Format::NOTES_BYTES + group * IN_SHARED * Layout::PANEL_BYTES;
    math.ov.load(own.ov.of(job), own.ov.token, rows, room, group);
    math.qk.load(own.qk.of(job), own.qk.token, rows, room + Layout::BYTES, group);
    math.scale = own.scale * 1.44269504f;
  }

  __device__ float4* place_in(int berth) const {
    const i64 first = i64(berth * GROUPS + group) * SUMS * DIM / 8 * GROUP_THREADS;
    return own.berths + first + threadIdx.x % GROUP_THREADS;
  }

  __device__ void write(Math& math, const Job& job, int slice) const {
    const int size = size_of(job, slice);
    const int block = min(slice, p.slices - 1) * SLICE >> __ffs(own.block_size) - 1;
    const i64 mean = sequence(job) * (p.slices * SLICE >> __ffs(own.block_size) - 1) + block;
    const int sharers = own.has_means ? min(__ldg(own.block_sizes + block), own.block_size) : 1;
    const float share = __fdividef(own.block_size, max(sharers, 1));
    int tokens[2];
    bool is_real[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = slice * SLICE + row_in_slice(r);
      tokens[r] = slice >= p.slices ? -1 : own.has_tokens ? __ldg(own.tokens + row) : row;
      is_real[r] = row_in_slice(r) < size;
    }
#pragma unroll
    for (int which = 0; which < SUMS; ++which) {
      const u32* pairs = reinterpret_cast<const u32*>(own.of_means[which] + mean * DIM);
      const float factor = which ? 1 : own.scale;
      u32 rows[DIM / 4];
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) {
        const float2 term = unpack<T>(own.has_means ? __ldg(pairs + i / 2 * 4 + threadIdx.x % 4) : 0);
        const float* sum = math.sums[which] + 2 * i;
        const u32 pair = pack<T>(sum[0] * factor + term.x * share, sum[1] * factor + term.y * share);
        rows[i] = is_real[i % 2] ? pair : 0;
      }
      store_rows(rows, own.results[which].of(job), own.results[which].token, tokens);
    }
  }

  // Each matmul that the arithmetic waits for is started together with one that it does not. A wait
  // for the next buffer follows the arithmetic, or ptxas would put the wait for that matmul first.
  __device__ void add_slabs(Math& math, Turn& turn) {
    constexpr bool EARLY = !FOR_KEYS && X_EARLY;
    u32 qk = slab(turn).landed_values(), ov = slab(turn).landed_keys();
    math.start_dots(math.weights, math.qk, qk);
    if (EARLY) math.start_dots(math.slopes, math.ov, ov);
    wait_for_products();
    math.find_weights(format.note(qk));
    if constexpr (EARLY) {
      math.find_slopes(0);
      slab(turn).fill_overhangs(math.slopes, 0);
      announce(turn, Step::KEYS_USED);
      pack_all<T>(math.slopes, math.packed);
      Turn next = turn.is(Turn::ENDS_JOB) ? turn : take_turn();
#pragma unroll 1
      while (!turn.is(Turn::ENDS_JOB)) {
        const Turn previous = turn;
        turn = next;
        math.start_dots(math.weights, math.qk, slab(turn).landed_values());
        math.start_dots(math.slopes, math.ov, slab(turn).landed_keys());
        math.start_sum(0, slab(previous).values);
        wait_for_products<2>();
        math.find_weights(0);
        if (!turn.is(Turn::ENDS_JOB)) next = take_turn();
        wait_for_products<1>();
        announce(turn, Step::KEYS_USED);
        math.find_slopes(0);
        slab(turn).fill_overhangs(math.slopes, 0);
        math.finish_sum(0);
        announce(previous, Step::VALUES_USED);
        pack_all<T>(math.slopes, math.packed);
      }
      qk = slab(turn).values;
    } else {
#pragma unroll 1
    for (;;) {
      if (FOR_KEYS) pack_all<T>(math.weights, math.packed);
      math.start_dots(math.slopes, math.ov, ov);
      if (FOR_KEYS) math.start_sum(SUMS - 1, ov);
      const bool is_last = turn.is(Turn::ENDS_JOB);
      const Turn next = is_last ? turn : take_turn();
      wait_for_products<SUMS - 1>();
      math.find_slopes(format.note(ov));
      if (!FOR_KEYS) slab(turn).fill_overhangs(math.slopes, 0);
      const u32 next_qk = slab(next).landed_values();
      if (FOR_KEYS) math.finish_sum(SUMS - 1);
      announce(turn, Step::KEYS_USED);
      pack_all<T>(math.slopes, math.packed);
      if (is_last) break;

      math.start_dots(math.weights, math.qk, next_qk);
      math.start_sum(0, qk);
      wait_for_products<1>();
      math.find_weights(format.note(qk = next_qk));
      ov = slab(next).landed_keys();
      math.finish_sum(0);
      announce(turn, Step::VALUES_USED);
      turn = next;
    }
    }
    math.start_sum(0, qk);
    math.finish_sum(0);
  }

  __device__ void run_job(Turn turn) {
    Math math;
    {
      const Job& job = slab(turn).step().job;
      load_own(math, job, job.slices[group]);
      if (turn.is(Turn::RESUMES)) {
#pragma unroll
        for (int i = 0; i < SUMS; ++i) load_sums(math.sums[i], place_in(job.berth) + i * DIM / 8 * GROUP_THREADS);
      }
    }
    add_slabs(math, turn);

    const Job job = slab(turn).step().job;
    const int slice = slab(turn).step().job.slices[group];
    __syncwarp();  // every lane has the job before one of them frees its step
    announce(turn, Step::VALUES_USED);
    if (turn.is(Turn::SUSPENDS)) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) store_sums(math.sums[i], place_in(job.berth) + i * DIM / 8 * GROUP_THREADS);
    } else {
      write(math, job, slice);
    }
    if (turn.is(Turn::RESUMES | Turn::SUSPENDS)) count_for_warp(p.visits + job.berth, 1);
  }
};

#define MAP const __grid_constant__ jitkern::TensorMap

__global__ void __launch_bounds__(JITKERN_THREADS, 1) block_sparse_backward(
    const T* own_qk, const T* own_ov, T* d_qk, T* d_v, const T* d_qk_means, const T* d_v_means,
    const float* lse, const float* delta, const int* own_sizes, const int* block_sizes,
    const int* tokens, int has_means, int has_tokens, int heads, int own_heads, int other_heads,
    int own_slices, int block_size, int own_sizes_step, float scale,
    i64 own_qk_batch, i64 own_qk_head, i64 own_qk_token, i64 own_ov_batch, i64 own_ov_head,
    i64 own_ov_token, i64 d_batch, i64 d_head, i64 d_token,
    const int* chosen, const int* order, const int* part_votes, const int* pace_votes,
    int choices_batch, int choices_head, int has_order, const int* sizes, int key_blocks,
    int batch_size, int* jobs_drawn, int* visits, float* berths, int band,
    MAP qk_tall, MAP qk_short, MAP ov_tall, MAP ov_short) {
  extern __shared__ __align__(1024) char memory[];
  const Problem p{batch_size, heads, other_heads, own_slices, key_blocks, SLICE, sizes,
                  FOR_KEYS ? key_blocks : 0, reinterpret_cast<const u32*>(chosen), order,
                  part_votes, pace_votes, choices_batch, choices_head, has_order != 0, band,
                  reinterpret_cast<u32*>(jobs_drawn), reinterpret_cast<u32*>(visits)};
  const Format format{p, qk_tall, qk_short, ov_tall, ov_short, lse, delta,
                      u32(__cvta_generic_to_shared(memory))};
  play_roles<X_REGISTERS, Format::NOTE_BYTES>(memory, p, format, [&](const Reader<Format>& reader) {
    const Own own{{own_qk, own_qk_batch, own_qk_head, own_qk_token},
                  {own_ov, own_ov_batch, own_ov_head, own_ov_token},
                  {{d_qk, d_batch, d_head, d_token}, {d_v, d_batch, d_head, d_token}},
                  {d_qk_means, d_v_means}, own_sizes, block_sizes, tokens,
                  reinterpret_cast<float4*>(berths), own_sizes_step, own_heads, block_size,
                  has_means != 0, has_tokens != 0, scale};
    Group group{reader, p, own, format};
    for (Turn turn = group.take_turn(); !turn.is(Turn::STOP); turn = group.take_turn()) {
      group.run_job(turn);
    }
  });
}

}  // namespace block_sparse
