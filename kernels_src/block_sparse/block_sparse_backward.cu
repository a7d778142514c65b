// The gradients of block-sparse attention on Hopper: Q's, or with FOR_KEYS those of K and V.
//
// Each warpgroup keeps a bundle of its *own* side (block_bundles.py), which a job calls a slice. It
// reads the slices of the *other* side that are linked to that (block_links.py). `qk` is Q or K,
// and `ov` is dO or V. No block adds to another's sums, so the gradients are the same from run to
// run. Both launches therefore find S and dP.
#include "block_sparse_backward_math.cuh"

namespace block_sparse {

constexpr int GROUP_REGISTERS = 232;

struct Own {
  Strided<const T> qk, ov;
  Strided<T> gradients[2];
  const T* of_means[2];
  const int *sizes, *block_sizes, *tokens, *bundles;
  const u32* links;  // by slice, where the planner's are by bundle
  float4* berths;
  int sizes_step, heads, block_size;
  bool has_means, has_tokens;
  float scale;
};

// A warp's own rows, of which each thread holds parts of two.
struct Quarter {
  int slice, size, start;  // the size is the slice's

  __device__ int place(int which) const { return start + fresh_lane() / 4 + 8 * which; }
  __device__ bool is_real(int which) const { return place(which) < size; }
  __device__ int row(int which) const { return slice * SLICE + place(which); }
};

// In place of the slice whose links a warp has to look up.
constexpr int LINKED_TO_ALL = -1, LINKED_TO_NONE = -2;

struct Group : Reader<Format> {
  const Problem& p;
  const Own& own;
  const Format& format;

  __device__ i64 sequence(const Job& job) const { return job.batch * p.heads + job.head; }

  __device__ Quarter quarter_of(const Job& job, int bundle, int warp) const {
    if (bundle >= p.slices) return {bundle, 0, 0};  // which fills up the last pair
    const int quarter = __ldg(own.bundles + (sequence(job) * p.slices + bundle) * 4 + warp);
    const int size = __ldg(own.sizes + sequence(job) * own.sizes_step + quarter / 4);
    return {quarter / 4, size, quarter % 4 * SHORT};
  }

  // A bit for each slot of the step that is there only for the bundle's other slices.
  __device__ u32 unlinked_slots(int own_slice, Turn turn) const {
    if (own_slice < 0) return own_slice == LINKED_TO_ALL ? 0 : ~0u;
    const Step& step = slab(turn).step();
    const u32 slice = step.pieces[slab(turn).masked() ? fresh_lane() % SLOTS : 0].block;
    const u32* links = own.links + (sequence(step.job) * p.slices + own_slice) * p.words();
    return __ballot_sync(ALL_LANES, ~__ldg(links + slice / 32) >> slice % 32 & 1);
  }

  // Returns what `unlinked_slots` takes, through a reduction that makes it uniform.
  __device__ int load_own(Math& math, Job job, int bundle) const {
    const Quarter quarter = quarter_of(job, bundle, threadIdx.x / 32 % 4);
    const int neighbour = quarter_of(job, bundle, threadIdx.x % 4).slice;
    const bool is_shared = __any_sync(ALL_LANES, neighbour != quarter.slice);
    const int own_slice = is_shared ? quarter.slice : LINKED_TO_ALL;
    int rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool is_real = quarter.is_real(r);
      rows[r] = is_real ? quarter.row(r) : -1;
      const i64 at = sequence(job) * p.slices * SLICE + rows[r] + shift_for(quarter.size);
      math.lse[r] = is_real && !FOR_KEYS ? __ldg(format.lse + at) : 0;
      math.delta[r] = is_real && !FOR_KEYS ? __ldg(format.delta + at) : 0;
    }
    job.head /= p.heads / own.heads;
    const u32 room = rings.extra() + Format::NOTES_BYTES + group * Format::OWN_BYTES;
    math.ov.load(own.ov.of(job), own.ov.token, rows, room, group);
    math.qk.load(own.qk.of(job), own.qk.token, rows, room + Layout::BYTES, group);
    math.scale = own.scale * 1.44269504f;
    return __reduce_or_sync(ALL_LANES, quarter.start < quarter.size ? own_slice : LINKED_TO_NONE);
  }

  __device__ float4* place_in(int berth, int which) const {
    const i64 first = (i64(berth * GROUPS + group) * SUMS + which) * DIM / 8 * GROUP_THREADS;
    return own.berths + first + threadIdx.x % GROUP_THREADS;
  }

  // With `has_means`, a block's real rows share its mean's gradient, which is over the block size.
  __device__ void write(Math& math, const Job& job, int bundle) const {
    const Quarter quarter = quarter_of(job, bundle, threadIdx.x / 32 % 4);
    const int slice = quarter.slice, shift = __ffs(own.block_size / SLICE) - 1;
    const int block = min(slice, p.slices - 1) >> shift;
    const int sharers = own.has_means ? min(__ldg(own.block_sizes + block), own.block_size) : 1;
    const float share = __fdividef(own.block_size, max(sharers, 1));
    int tokens[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = quarter.row(r);
      tokens[r] = slice >= p.slices ? -1 : own.has_tokens ? __ldg(own.tokens + row) : row;
    }
    const bool is_real[2] = {quarter.is_real(0), quarter.is_real(1)};
#pragma unroll
    for (int which = 0; which < SUMS; ++which) {
      const T* mean = own.of_means[which] + (sequence(job) * (p.slices >> shift) + block) * DIM;
      const u32* pairs = reinterpret_cast<const u32*>(mean) + threadIdx.x % 4;
      const float factor = which ? 1 : own.scale;
      u32 rows[DIM / 4];
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) {
        const auto [low, high] = unpack<T>(own.has_means ? __ldg(pairs + i / 2 * 4) : 0);
        const float* sum = math.sums[which] + 2 * i;
        const u32 pair = pack<T>(sum[0] * factor + low * share, sum[1] * factor + high * share);
        rows[i] = is_real[i % 2] ? pair : 0;
      }
      store_rows(rows, own.gradients[which].of(job), own.gradients[which].token, tokens);
    }
  }

  // Each matmul that the arithmetic waits for is started together with one that it does not. A wait
  // for the next buffer follows the arithmetic, or ptxas would put the wait for that matmul first.
  __device__ void add_slabs(Math& math, int own_slice, Turn& turn) {
    u32 qk = slab(turn).landed_values(), ov = slab(turn).landed_keys();
    math.qk.start_dots(math.weights, qk);
    math.find_weights<0>(format.note(qk), unlinked_slots(own_slice, turn));
#pragma unroll 1
    for (;;) {
      if (FOR_KEYS) pack_all<T>(math.weights, math.packed);
      math.ov.start_dots(math.slopes, ov);
      if (FOR_KEYS) math.start_sum(SUMS - 1, ov);
      const bool is_last = turn.is(Turn::ENDS_JOB);
      const Turn next = is_last ? turn : take_turn();
      if (!FOR_KEYS) slab(next).landed_values();  // here, where a matmul hides the wait
      wait_for_products<SUMS - 1>();
      math.find_slopes(format.note(ov));
      if (!FOR_KEYS) slab(turn).fill_overhangs(math.slopes, 0);
      const u32 next_qk = FOR_KEYS ? slab(next).landed_values() : slab(next).values;
      if (FOR_KEYS) math.finish_sum(SUMS - 1);
      announce(turn, Step::KEYS_USED);
      pack_all<T>(math.slopes, math.packed);
      if (is_last) break;

      math.qk.start_dots(math.weights, next_qk);
      math.start_sum(0, qk);
      math.find_weights<1>(format.note(qk = next_qk), unlinked_slots(own_slice, next));
      ov = slab(next).landed_keys();
      math.finish_sum(0);
      announce(turn, Step::VALUES_USED);
      turn = next;
    }
    math.start_sum(0, qk);
    math.finish_sum(0);
  }

  __device__ void run_job(Turn turn) {
    Math math;
    int own_slice;
    {
      const Job& job = slab(turn).step().job;
      own_slice = load_own(math, job, job.slices[group]);
      if (turn.is(Turn::RESUMES)) {
#pragma unroll
        for (int i = 0; i < SUMS; ++i) load_sums(math.sums[i], place_in(job.berth, i));
      }
    }
    add_slabs(math, own_slice, turn);

    const Job job = slab(turn).step().job;
    const int bundle = slab(turn).step().job.slices[group];
    __syncwarp();  // every lane has the job before one of them frees its step
    announce(turn, Step::VALUES_USED);
    if (turn.is(Turn::SUSPENDS)) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) store_sums(math.sums[i], place_in(job.berth, i));
    } else {
      write(math, job, bundle);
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
    int batch_size, int* counters, int* visits, float* berths, int band, const int* bundles,
    const int* links, MAP qk_tall, MAP qk_short, MAP ov_tall, MAP ov_short) {
  extern __shared__ __align__(1024) char memory[];
  const Problem p{batch_size, heads, other_heads, own_slices, key_blocks, SLICE, sizes,
                  FOR_KEYS ? key_blocks : 0, reinterpret_cast<const u32*>(chosen), order,
                  part_votes, pace_votes, choices_batch, choices_head, has_order != 0, band,
                  reinterpret_cast<u32*>(counters), reinterpret_cast<u32*>(visits)};
  const Format format{p, qk_tall, qk_short, ov_tall, ov_short, lse, delta,
                      u32(__cvta_generic_to_shared(memory))};
  play_roles<GROUP_REGISTERS, Format::NOTE_BYTES>(memory, p, format, [&](Reader<Format> reader) {
    const Own own{{own_qk, own_qk_batch, own_qk_head, own_qk_token},
                  {own_ov, own_ov_batch, own_ov_head, own_ov_token},
                  {{d_qk, d_batch, d_head, d_token}, {d_v, d_batch, d_head, d_token}},
                  {d_qk_means, d_v_means}, own_sizes, block_sizes, tokens, bundles,
                  reinterpret_cast<const u32*>(links), reinterpret_cast<float4*>(berths),
                  own_sizes_step, own_heads, block_size, has_means != 0, has_tokens != 0, scale};
    Group group{reader, p, own, format};
    for (Turn turn = group.take_turn(); !turn.is(Turn::STOP); turn = group.take_turn()) {
      group.run_job(turn);
    }
  });
}

}  // namespace block_sparse
