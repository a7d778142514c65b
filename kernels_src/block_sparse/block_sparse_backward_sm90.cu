// The gradients of block-sparse attention on Hopper: Q's, or with FOR_KEYS those of K and V.
//
// Each consumer keeps a packed slice of its *own* side (block_packing_sm90.py). It
// reads the slices of the *other* side that are linked to that (block_links.py). `qk` is Q or K,
// and `ov` is dO or V. No block adds to another's sums, so the gradients are the same from run to
// run. Both launches therefore find S and dP.
#include "block_sparse_backward_math_sm90.cuh"

namespace block_sparse {

constexpr int CONSUMER_REGISTERS = 232;

struct Own {
  Strided<const T> qk, ov;
  Strided<T> gradients[2];
  const T* of_means[2];
  const int *sizes, *block_sizes, *tokens, *quarters;
  const u32* links;  // by slice, where the scheduler's are by packed slice
  float4* partials;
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

struct Consumer : QueueReader<Format> {
  const Problem& p;
  const Own& own;
  const Format& format;

  __device__ i64 sequence(const WorkTile& work) const { return work.batch * p.heads + work.head; }

  __device__ Quarter quarter_of(const WorkTile& work, int packed_slice, int warp) const {
    if (packed_slice >= p.slices) return {packed_slice, 0, 0};  // which fills up the last pair
    const int quarter = __ldg(own.quarters + (sequence(work) * p.slices + packed_slice) * 4 + warp);
    const int size = __ldg(own.sizes + sequence(work) * own.sizes_step + quarter / 4);
    return {quarter / 4, size, quarter % 4 * SHORT};
  }

  // A bit for each slot of the step that is there only for the slices packed with this one.
  __device__ u32 unlinked_slots(int own_slice, Turn turn) const {
    if (own_slice < 0) return own_slice == LINKED_TO_ALL ? 0 : ~0u;
    const Step& step = kv(turn).step();
    const u32 slice = step.pieces[kv(turn).masked() ? fresh_lane() % SLOTS : 0].block;
    const u32* links = own.links + (sequence(step.work) * p.slices + own_slice) * p.words();
    return __ballot_sync(ALL_LANES, ~__ldg(links + slice / 32) >> slice % 32 & 1);
  }

  // Returns what `unlinked_slots` takes, through a reduction that makes it uniform.
  __device__ int load_own(Math& math, WorkTile work, int packed_slice) const {
    const Quarter quarter = quarter_of(work, packed_slice, threadIdx.x / 32 % 4);
    const int neighbour = quarter_of(work, packed_slice, threadIdx.x % 4).slice;
    const bool is_shared = __any_sync(ALL_LANES, neighbour != quarter.slice);
    const int own_slice = is_shared ? quarter.slice : LINKED_TO_ALL;
    int rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool is_real = quarter.is_real(r);
      rows[r] = is_real ? quarter.row(r) : -1;
      const i64 at = sequence(work) * p.slices * SLICE + rows[r] + shift_for(quarter.size);
      math.lse[r] = is_real && !FOR_KEYS ? __ldg(format.lse + at) : 0;
      math.delta[r] = is_real && !FOR_KEYS ? __ldg(format.delta + at) : 0;
    }
    work.head /= p.heads / own.heads;
    const u32 room = rings.extra() + Format::ALL_STATS_BYTES + group * Format::OWN_BYTES;
    math.ov.load(own.ov.of(work), own.ov.token, rows, room, group);
    math.qk.load(own.qk.of(work), own.qk.token, rows, room + Layout::BYTES, group);
    math.scale = own.scale * 1.44269504f;
    return __reduce_or_sync(ALL_LANES, quarter.start < quarter.size ? own_slice : LINKED_TO_NONE);
  }

  __device__ float4* partial_at(int partial, int which) const {
    const i64 first = (i64(partial * CONSUMERS + group) * ACCS + which) * DIM / 8 * GROUP_THREADS;
    return own.partials + first + threadIdx.x % GROUP_THREADS;
  }

  // With `has_means`, a block's real rows share its mean's gradient, which is over the block size.
  __device__ void write(Math& math, const WorkTile& work, int packed_slice) const {
    const Quarter quarter = quarter_of(work, packed_slice, threadIdx.x / 32 % 4);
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
    for (int which = 0; which < ACCS; ++which) {
      const T* mean = own.of_means[which] + (sequence(work) * (p.slices >> shift) + block) * DIM;
      const u32* pairs = reinterpret_cast<const u32*>(mean) + threadIdx.x % 4;
      const float factor = which ? 1 : own.scale;
      u32 rows[DIM / 4];
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) {
        const auto [low, high] = unpack<T>(own.has_means ? __ldg(pairs + i / 2 * 4) : 0);
        const float* sum = math.acc[which] + 2 * i;
        const u32 pair = pack<T>(sum[0] * factor + low * share, sum[1] * factor + high * share);
        rows[i] = is_real[i % 2] ? pair : 0;
      }
      store_rows(rows, own.gradients[which].of(work), own.gradients[which].token, tokens);
    }
  }

  // Each matmul that the arithmetic waits for is started together with one that it does not. A wait
  // for the next buffer follows the arithmetic, or ptxas would put the wait for that matmul first.
  __device__ void add_kv_tiles(Math& math, int own_slice, Turn& turn) {
    u32 qk = kv(turn).wait_values(), ov = kv(turn).wait_keys();
    math.qk.start_dots(math.weights, qk);
    math.find_weights<0>(format.stats(qk), unlinked_slots(own_slice, turn));
#pragma unroll 1
    for (;;) {
      if (FOR_KEYS) pack_all<T>(math.weights, math.packed);
      math.ov.start_dots(math.ds, ov);
      if (FOR_KEYS) math.start_acc(ACCS - 1, ov);
      const bool is_last = turn.is(Turn::ENDS_WORK);
      const Turn next = is_last ? turn : take_turn();
      if (!FOR_KEYS) kv(next).wait_values();  // here, where a matmul hides the wait
      wgmma_wait<ACCS - 1>();
      math.find_ds(format.stats(ov));
      if (!FOR_KEYS) kv(turn).fill_overhangs(math.ds, 0);
      const u32 next_qk = FOR_KEYS ? kv(next).wait_values() : kv(next).values;
      if (FOR_KEYS) math.finish_acc(ACCS - 1);
      arrive(turn, Step::KEYS_USED);
      pack_all<T>(math.ds, math.packed);
      if (is_last) break;

      math.qk.start_dots(math.weights, next_qk);
      math.start_acc(0, qk);
      math.find_weights<1>(format.stats(qk = next_qk), unlinked_slots(own_slice, next));
      ov = kv(next).wait_keys();
      math.finish_acc(0);
      arrive(turn, Step::VALUES_USED);
      turn = next;
    }
    math.start_acc(0, qk);
    math.finish_acc(0);
  }

  __device__ void run_work(Turn turn) {
    Math math;
    int own_slice;
    {
      const WorkTile& work = kv(turn).step().work;
      own_slice = load_own(math, work, work.slices[group]);
      if (turn.is(Turn::RESUMES)) {
#pragma unroll
        for (int i = 0; i < ACCS; ++i) load_partial(math.acc[i], partial_at(work.partial, i));
      }
    }
    add_kv_tiles(math, own_slice, turn);

    const WorkTile work = kv(turn).step().work;
    const int packed_slice = kv(turn).step().work.slices[group];
    __syncwarp();  // every lane has the work tile before one of them frees its step
    arrive(turn, Step::VALUES_USED);
    if (turn.is(Turn::SUSPENDS)) {
#pragma unroll
      for (int i = 0; i < ACCS; ++i) store_partial(math.acc[i], partial_at(work.partial, i));
    } else {
      write(math, work, packed_slice);
    }
    if (turn.is(Turn::RESUMES | Turn::SUSPENDS)) count_for_warp(p.semaphores + work.partial, 1);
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
    const int* chosen, const int* order, const int* split_votes, const int* pace_votes,
    int choices_batch, int choices_head, int has_order, const int* sizes, int key_blocks,
    int batch_size, int* counters, int* semaphores, float* partials, int band, const int* quarters,
    const int* links, MAP qk_tall, MAP qk_short, MAP ov_tall, MAP ov_short) {
  extern __shared__ __align__(1024) char memory[];
  const Problem p{batch_size, heads, other_heads, own_slices, key_blocks, SLICE, sizes,
                  FOR_KEYS ? key_blocks : 0, reinterpret_cast<const u32*>(chosen), order,
                  split_votes, pace_votes, choices_batch, choices_head, has_order != 0, band,
                  reinterpret_cast<u32*>(counters), reinterpret_cast<u32*>(semaphores)};
  const Format format{p, qk_tall, qk_short, ov_tall, ov_short, lse, delta,
                      u32(__cvta_generic_to_shared(memory))};
  const auto consume = [&](QueueReader<Format> reader) {
    const Own own{{own_qk, own_qk_batch, own_qk_head, own_qk_token},
                  {own_ov, own_ov_batch, own_ov_head, own_ov_token},
                  {{d_qk, d_batch, d_head, d_token}, {d_v, d_batch, d_head, d_token}},
                  {d_qk_means, d_v_means}, own_sizes, block_sizes, tokens, quarters,
                  reinterpret_cast<const u32*>(links), reinterpret_cast<float4*>(partials),
                  own_sizes_step, own_heads, block_size, has_means != 0, has_tokens != 0, scale};
    Consumer consumer{reader, p, own, format};
    for (Turn turn = consumer.take_turn(); !turn.is(Turn::STOP); turn = consumer.take_turn()) {
      consumer.run_work(turn);
    }
  };
  specialise_warps<CONSUMER_REGISTERS>(memory, p, format, consume);
}

}  // namespace block_sparse
