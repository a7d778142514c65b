// Turns the key blocks that two slices of queries chose into a queue of dense KV tiles.
//
// A block's real rows are cut into tall pieces of 64 and, for what is left, short pieces of 16. For
// keys that are read in place, the cut starts from the block's last real row, so that the odd piece
// hangs over its first row, where TMA reads zeros. Padding is thus never read, and costs at most 15
// rows a block.
//
// Blocks that both slices chose come first, and are loaded once. Then the slices take turns.
#pragma once

#include "block_sparse_queue_sm90.cuh"

namespace block_sparse {

enum class Cut { FROM_FIRST_ROW, FROM_LAST_ROW };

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

// A warp's walk over the blocks that a group chose and, as `shared` says, the other did or did not:
// once for the tall pieces, then for the short ones. It takes 32 words and 32 blocks at a time, one
// to a lane. Block by block, it would be slower than the tensor cores.
template <Cut CUT> class Pieces {
  const Problem& p;
  const Span& span;
  int group;
  bool shared;
  int height = TALL;

  int first_word = span.first_word - 32, blocks = 0, blocks_taken = 0;
  u32 word = 0;
  int block_ends = 0;

  // This lane's block fills the slots from `start` to `end`, counted from the next one to take.
  int slots_left = 0, start = 0, end = 0;
  Piece first = {};

  __device__ void take_words() {
    const int i = first_word + threadIdx.x % 32;
    const u32 *ours = span.rows[group], *theirs = span.rows[1 - group];
    word = i < span.end_word ? __ldg(ours + i) & (__ldg(theirs + i) ^ (shared ? 0 : ~0u)) : 0;
    block_ends = running_sum(__popc(word));
    blocks = __shfl_sync(ALL_LANES, block_ends, 31);
    blocks_taken = 0;
  }

  __device__ void take_blocks() {
    const int rank = blocks_taken + threadIdx.x % 32;
    const int block = 32 * first_word + find_set_bit(word, block_ends, rank);
    const u32 rows = rank < blocks ? min(max(__ldg(span.sizes + block), 0), p.block_size) : 0;
    const int rest = rows % TALL, short_slots = (rest + SHORT - 1) / SHORT;
    const int slots = height == TALL ? (rows - rest) / SHORT : short_slots;
    if constexpr (CUT == Cut::FROM_LAST_ROW) {
      first = {block, height == TALL ? rest : rest - short_slots * SHORT};
    } else {
      first = {block, height == TALL ? 0 : int(rows) - rest};
    }
    end = running_sum(slots);
    start = end - slots;
    slots_left = __shfl_sync(ALL_LANES, end, 31);
    blocks_taken += 32;
  }

  __device__ void seek() {
    while (slots_left == 0 && !done()) {
      if (blocks_taken < blocks) {
        take_blocks();
      } else if ((first_word += 32) < span.end_word) {
        take_words();
      } else {
        height = height == TALL ? SHORT : 0;
        first_word = span.first_word - 32;
      }
    }
  }

  template <int Stride> __device__ void take(Piece* pieces, int slots) {
    const u32 owned = (1u << min(max(end, 0), slots)) - (1u << min(max(start, 0), slots));
    const int row = first.row - start * SHORT;
#pragma unroll
    for (int i = 0; i < SLOTS; i += Stride) {
      if (owned >> i & 1) pieces[i] = {first.block, row + i * SHORT};
    }
    slots_left -= slots, start -= slots, end -= slots;
  }

 public:
  __device__ Pieces(const Problem& p, const Span& span, int group, bool shared)
      : p(p), span(span), group(group), shared(shared) {
    seek();
  }

  __device__ bool done() const { return height == 0; }

  // Returns how many of the slots hold tall pieces. If all do, only the first of each is written.
  __device__ int fill(Step& step) {
    if (height == TALL && slots_left > SLOTS) {
      take<TALL / SHORT>(step.pieces, SLOTS);
      return SLOTS;
    }
    int filled = 0, tall_slots = 0;
#pragma unroll 1
    for (; filled < SLOTS && !done(); seek()) {
      const int taken = min(slots_left, SLOTS - filled);
      take<1>(step.pieces + filled, taken);
      filled += taken;
      if (height == TALL) tall_slots = filled;
    }
    // A slot with nothing to hold lies wholly outside its block.
    const int lane = threadIdx.x % 32;
    if (filled <= lane && lane < SLOTS) step.pieces[lane] = {0, -SHORT};
    return tall_slots;
  }
};

template <class Format> class SchedulerWarp {
  static constexpr Cut CUT = Format::CUT;

  const Problem& p;
  Queue queue;
  u32 position = 0, turns_given[CONSUMERS] = {};
  WorkTile work = {};
  u32 work_flags = 0;

  __device__ Step& free_step() const {
    if (position >= Queue::DEPTH) queue.wait(position - Queue::DEPTH, Step::VALUES_USED);
    return queue[position];
  }

  __device__ void arrive(u32 at, int event) const {
    __syncwarp();
    queue.barrier(at, event).arrive_for_warp();
  }

  __device__ void fill_step(Pieces<CUT>& pieces) {
    Step& step = free_step();
    const int tall_slots = pieces.fill(step);
    if (threadIdx.x % 32 == 0) step.tall_slots = tall_slots, step.work = work;
    work_flags = work_flags & ~Turn::MASKED | (tall_slots < SLOTS ? Turn::MASKED : 0);
    arrive(position++, Step::SCHEDULED);
  }

  // For the step that was filled last.
  __device__ void give_turn(int group, u32 flags) {
    const u32 at = position - 1;
    const Turn turn =
        Turn::of(flags | work_flags, at, at % Format::KEY_BUFFERS, at % Format::VALUE_BUFFERS);
    if (threadIdx.x % 32 == 0) queue[turns_given[group]].turns[group] = turn;
    arrive(turns_given[group]++, Step::TURN_GIVEN + group);
  }

  // Each group gets at least one KV tile, if only an empty one. Until its last, at most one of the
  // other's lies between two of its own, so that it never waits for keys behind its own values.
  __device__ void schedule_work(const Span& span) {
    Pieces<CUT> shared(p, span, 0, true);
    const bool any_shared = !shared.done();
    while (!shared.done()) {
      fill_step(shared);
      if (!shared.done()) give_turn(0, Turn::SHARED), give_turn(1, Turn::SHARED);
    }

    Pieces<CUT> own[CONSUMERS] = {{p, span, 0, false}, {p, span, 1, false}};
    const auto end_flag = [&](int group) { return own[group].done() ? Turn::ENDS_WORK : 0; };
    if (any_shared) {
      give_turn(0, Turn::SHARED | end_flag(0));
      give_turn(1, Turn::SHARED | end_flag(1));
    }
    bool open[CONSUMERS] = {!(any_shared && own[0].done()), !(any_shared && own[1].done())};
    while (open[0] || open[1]) {
#pragma unroll
      for (int group = 0; group < CONSUMERS; ++group) {
        if (!open[group]) continue;
        fill_step(own[group]);
        give_turn(group, end_flag(group));
        open[group] = !own[group].done();
      }
    }
  }

 public:
  __device__ SchedulerWarp(const Problem& p, Queue queue) : p(p), queue(queue) {}

  __device__ void schedule_all() {
    SparseTileScheduler scheduler(p);
    for (Span span; scheduler.fetch_next_work(work, span);) {
      work_flags = (span.is_first ? 0 : Turn::RESUMES) | (span.is_last ? 0 : Turn::SUSPENDS);
      schedule_work(span);
    }
    free_step().tall_slots = Step::NO_MORE;
    arrive(position, Step::SCHEDULED);
    give_turn(0, Turn::STOP), give_turn(1, Turn::STOP);
  }
};

}  // namespace block_sparse
