// Turns the key blocks that two slices of queries chose into a queue of dense slabs of real keys.
//
// A block's real rows are cut into tall pieces of 64 and, for what is left, short pieces of 16. The
// cut starts from the block's last real row, so that the odd piece hangs over its first row, where
// TMA reads zeros. Padding is thus never read, and costs at most 15 rows a block.
//
// Blocks that both slices chose come first, and are loaded once. Then the slices take turns.
#pragma once

#include "hopper_async.cuh"

namespace block_sparse {

using namespace hopper;
using i64 = long long;

constexpr int SLICE = 64;  // the queries of one warpgroup
constexpr int GROUPS = 2;
constexpr int TALL = 64, SHORT = 16;
constexpr int SLOTS = KEYS / SHORT;

struct Problem {
  int batch_size, heads, heads_per_key, slices, key_blocks, block_size;
  const int* sizes;
  const u32* chosen;  // a row of bits for each query block
  i64 chosen_batch, chosen_head;

  __device__ int pairs() const { return (slices + 1) / GROUPS; }
  // A slice past the end, which fills up the last pair, counts as the last.
  __device__ int query_block(int slice) const {
    return min(slice, slices - 1) * SLICE >> __ffs(block_size) - 1;
  }
  __device__ int words() const { return (key_blocks + 31) / 32; }
};

// Two neighbouring slices of one head.
struct Job {
  int batch, head, first_slice;
};

struct alignas(8) Piece {
  int block, row;
};

struct Step {
  static constexpr u32 MASKED = 16, STOP = 32;
  __device__ static constexpr u32 for_group(int group) { return 1 << group; }
  __device__ static constexpr u32 ends_group(int group) { return 4 << group; }

  enum Event { PLANNED, KEYS_LANDED, VALUES_LANDED, KEYS_USED, VALUES_USED, EVENTS };

  u64 barriers[EVENTS];
  u32 flags;
  int tall_slots;
  Job job;
  int key_head;
  Piece pieces[8];  // for each slot of 16 rows, where they start
};

// Barriers belong to steps rather than to buffers, and each passes one phase for each use of its
// step. So a group can skip the other's slabs without waiting for them to land. A step is free once
// its values are used.
struct Queue {
  static constexpr int DEPTH = 16;
  Step* steps;

  __device__ Step& operator[](u32 position) const { return steps[position % DEPTH]; }

  __device__ Barrier barrier(u32 position, int event) const {
    return {u32(__cvta_generic_to_shared(&(*this)[position].barriers[event]))};
  }

  __device__ void wait(u32 position, int event) const {
    barrier(position, event).wait(position / DEPTH & 1);
  }

  __device__ void init() const {
    if (const int event = threadIdx.x / DEPTH; event < Step::EVENTS) {
      barrier(threadIdx.x, event).init(event < Step::KEYS_USED ? 1 : 4 * GROUPS);
    }
  }
};

__device__ inline int running_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// The place of the set bit that has `rank` others before it, where each lane holds one word and
// `ends` is the running count of set bits.
__device__ inline int find_set_bit(u32 word, int ends, int rank) {
  int lane = 0, bit = 0;
#pragma unroll
  for (int step = 16; step; step /= 2) {
    if (__shfl_sync(ALL_LANES, ends, lane + step - 1) <= rank) lane += step;
  }
  rank -= __shfl_sync(ALL_LANES, ends - __popc(word), lane);
  word = __shfl_sync(ALL_LANES, word, lane);
#pragma unroll
  for (int step = 16; step; step /= 2) {
    if (__popc(word & (1u << bit + step) - 1) <= rank) bit += step;
  }
  return 32 * lane + bit;
}

// A warp's walk over the blocks whose bit is set in `ours` and, as `shared` says, set or clear in
// `theirs`: once for the tall pieces, then for the short ones. It takes 32 words and 32 blocks at a
// time, one to a lane. Block by block, it would be slower than the tensor cores.
class Pieces {
  const Problem& p;
  const u32 *ours, *theirs;
  bool shared;
  int height = TALL;

  int first_word = -32, blocks = 0, blocks_taken = 0;
  u32 word = 0;
  int block_ends = 0;

  // This lane's block fills the slots from `start` to `end`, counted from the next one to take.
  int slots_left = 0, start = 0, end = 0;
  Piece first = {};

  __device__ void take_words() {
    const int i = first_word + threadIdx.x % 32;
    word = i < p.words() ? __ldg(ours + i) & (__ldg(theirs + i) ^ (shared ? 0 : ~0u)) : 0;
    block_ends = running_sum(__popc(word));
    blocks = __shfl_sync(ALL_LANES, block_ends, 31);
    blocks_taken = 0;
  }

  __device__ void take_blocks() {
    const int rank = blocks_taken + threadIdx.x % 32;
    const int block = 32 * first_word + find_set_bit(word, block_ends, rank);
    const u32 rows = rank < blocks ? min(max(__ldg(p.sizes + block), 0), p.block_size) : 0;
    const int rest = rows % TALL, short_slots = (rest + SHORT - 1) / SHORT;
    const int slots = height == TALL ? (rows - rest) / SHORT : short_slots;
    first = {block, height == TALL ? rest : rest - short_slots * SHORT};
    end = running_sum(slots);
    start = end - slots;
    slots_left = __shfl_sync(ALL_LANES, end, 31);
    blocks_taken += 32;
  }

  __device__ void seek() {
    while (slots_left == 0 && !done()) {
      if (blocks_taken < blocks) {
        take_blocks();
      } else if ((first_word += 32) < p.words()) {
        take_words();
      } else {
        height = height == TALL ? SHORT : 0;
        first_word = -32;
      }
    }
  }

 public:
  __device__ Pieces(const Problem& p, const u32* ours, const u32* theirs, bool shared)
      : p(p), ours(ours), theirs(theirs), shared(shared) {
    seek();
  }

  __device__ bool done() const { return height == 0; }

  __device__ void fill(Step& step) {
    int filled = 0, tall_slots = 0;
#pragma unroll 1
    for (; filled < SLOTS && !done(); seek()) {
#pragma unroll
      for (int i = 0; i < SLOTS; ++i) {
        if (start <= i && i < min(end, SLOTS - filled)) {
          step.pieces[filled + i] = {first.block, first.row + (i - start) * SHORT};
        }
      }
      const int taken = min(slots_left, SLOTS - filled);
      filled += taken, slots_left -= taken, start -= taken, end -= taken;
      if (height == TALL) tall_slots = filled;
    }
    // A slot with nothing to hold lies wholly outside its block.
    const int lane = threadIdx.x % 32;
    if (filled <= lane && lane < SLOTS) step.pieces[lane] = {0, -SHORT};
    if (lane == 0) step.tall_slots = tall_slots;
  }
};

class Planner {
  const Problem& p;
  Queue queue;
  u32 position = 0;
  Job job = {};
  int key_head = 0;

  __device__ Step& free_step() const {
    if (position >= Queue::DEPTH) queue.wait(position - Queue::DEPTH, Step::VALUES_USED);
    return queue[position];
  }

  __device__ void publish(u32 flags) {
    if (threadIdx.x % 32 == 0) {
      Step& step = queue[position];
      step.flags = flags | (step.tall_slots < SLOTS ? Step::MASKED : 0);
      step.job = job;
      step.key_head = key_head;
    }
    __syncwarp();
    queue.barrier(position++, Step::PLANNED).arrive_for_warp();
  }

  __device__ const u32* chosen_by(int slice) const {
    return p.chosen + job.batch * p.chosen_batch + job.head * p.chosen_head +
           i64(p.query_block(slice)) * p.words();
  }

  __device__ static u32 end_if(const Pieces& pieces, int group) {
    return pieces.done() ? Step::ends_group(group) : 0;
  }

  // Each group gets at least one slab, if only an empty one. Until its last, at most one of the
  // other's lies between two of its own, so that it never waits for keys behind its own values.
  __device__ void plan_job() {
    constexpr u32 BOTH = Step::for_group(0) | Step::for_group(1);
    const u32 *first = chosen_by(job.first_slice), *second = chosen_by(job.first_slice + 1);
    Pieces shared(p, first, second, true);
    const bool any_shared = !shared.done();
    while (!shared.done()) {
      shared.fill(free_step());
      if (!shared.done()) publish(BOTH);
    }

    Pieces own[GROUPS] = {{p, first, second, false}, {p, second, first, false}};
    if (any_shared) publish(BOTH | end_if(own[0], 0) | end_if(own[1], 1));
    bool open[GROUPS] = {!(any_shared && own[0].done()), !(any_shared && own[1].done())};
    while (open[0] || open[1]) {
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) {
        if (!open[group]) continue;
        own[group].fill(free_step());
        publish(Step::for_group(group) | end_if(own[group], group));
        open[group] = !own[group].done();
      }
    }
  }

 public:
  __device__ Planner(const Problem& p, Queue queue) : p(p), queue(queue) {}

  // Jobs are drawn from a counter, since rows differ in length and blocks in their share of L2.
  __device__ void plan_all(u32* jobs_drawn) {
    const u32 jobs = p.batch_size * p.heads * p.pairs();
    for (u32 index = blockIdx.x; index < jobs;) {
      const int sequence = index / p.pairs();
      job = {sequence / p.heads, sequence % p.heads, int(index % p.pairs()) * GROUPS};
      key_head = job.head / p.heads_per_key;
      plan_job();
      if (threadIdx.x % 32 == 0) index = gridDim.x + atomicAdd(jobs_drawn, 1);
      index = __shfl_sync(ALL_LANES, index, 0);
    }
    free_step();
    publish(Step::STOP);
  }
};

}  // namespace block_sparse
