// The tile scheduler of the persistent blocks. A work tile is two slices of one head's queries,
// over all of the keys that they chose or over one split of them.
//
// Where the keys that neighbouring work tiles read would not stay in L2, block_survey_sm90.py picks
// a remedy:
// - Pacing. Blocks start their work tiles together, and so pass through the keys side by side. That
//   takes work tiles of about one length, and not so long that the blocks drift apart.
// - Split-KV. A band of work tiles goes through its first splits, then through its second, and so
//   on. In between, each one's partial result waits in global memory, behind a semaphore.
//
// Which block runs a work tile, and when, never changes its result.
#pragma once

#include "hopper_async.cuh"

namespace block_sparse {

using namespace hopper;

constexpr int SLICE = 64;  // the queries of one warpgroup
constexpr int CONSUMERS = 2;

enum Counter { WORK_FETCHED, BLOCKS_STARTED, COUNTERS };

struct Problem {
  int batch_size, heads, key_heads, slices, key_blocks, block_size;
  const int* sizes;
  int sizes_step;  // from one head to the next
  // For each head: a row of bits for each query block, and what the survey found.
  const u32* chosen;
  const int* order;
  const int *split_votes, *pace_votes;
  int choices_batch, choices_head;
  bool has_order;
  int band;  // the number of partial results, or 0
  u32* counters;
  u32* semaphores;  // for each partial, the warps that have left it

  __device__ int pairs() const { return (slices + 1) / CONSUMERS; }
  // A slice past the end, which fills up the last pair, counts as the last.
  __device__ int query_block(int slice) const {
    return min(slice, slices - 1) * SLICE >> __ffs(block_size) - 1;
  }
  __device__ int query_blocks() const { return query_block(slices) + 1; }
  __device__ int words() const { return (key_blocks + 31) / 32; }
  __device__ i64 choices_of(int sequence) const {
    return sequence / heads * choices_batch + sequence % heads * choices_head;
  }
};

struct WorkTile {
  int batch, head, key_head, slices[CONSUMERS];
  int partial;
};

// The words of each slice's choice that a work tile covers.
struct Span {
  const u32* rows[CONSUMERS];
  const int* sizes;
  int first_word, end_word;
  bool is_first, is_last;  // of the work tile's splits
};

__device__ inline int running_sum(int value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// A warp's draws from the counter, which evens out rows of different lengths and blocks with
// different shares of L2. A work tile waits only for one that was drawn before it, and so is
// running.
class SparseTileScheduler {
  static constexpr int WARPS = 4 * CONSUMERS;
  static constexpr int PACED = 0;  // in place of a count of splits, to spare a register

  const Problem& p;
  int sequence = -1, splits = 0;
  u32 first = 0, count = 0;  // the sequence's draws
  u32 rounds = 0;            // the visits that earlier sequences paid to each partial
  u32 started = clock();     // the last work tile

  __device__ int mean_vote(const int* votes) const {
    return (__ldg(votes + p.choices_of(sequence)) + p.slices / 2) / p.slices;
  }

  __device__ bool reach(u32 index) {
    while (index - first >= count) {
      if (++sequence == p.batch_size * p.heads) return false;
      if (splits > 1) rounds += count / p.band;
      first += count;
      splits = !p.band ? 1 : mean_vote(p.pace_votes) ? PACED : mean_vote(p.split_votes);
      count = splits > 1 ? (p.pairs() + p.band - 1) / p.band * p.band * splits : p.pairs();
    }
    return true;
  }

  // Until all but the slowest blocks have drawn in this round, or for a third of the last work
  // tile's time. `blocks` have started: on a shared GPU, the others cannot until those end.
  __device__ void wait_for_round(u32 index, u32 blocks) const {
    const u32 enough = (index / blocks + 1) * blocks - blocks / 8;
    const u32 now = clock(), patience = (now - started) / 3;
    const volatile u32* fetched = p.counters + WORK_FETCHED;
    while (__any_sync(ALL_LANES, *fetched < enough && u32(clock()) - now < patience)) {
      __nanosleep(200);
    }
  }

  // Splits hold about as many chosen blocks each, wherever those lie.
  __device__ void narrow(Span& span, int split) const {
    const auto chosen_in = [&](int word) {
      return word < p.words() ? __popc(__ldg(span.rows[0] + word) | __ldg(span.rows[1] + word)) : 0;
    };
    const int lane = threadIdx.x % 32;
    int total = 0, before = 0;
    for (int word = lane; word < p.words(); word += 32) total += chosen_in(word);
    total = __reduce_add_sync(ALL_LANES, total);
    const int low = split ? total * split / splits : -1, high = total * (split + 1) / splits;
    span.first_word = span.end_word = 0;
    for (int word = 0; word < p.words() && before <= high; word += 32) {
      const int through = before + running_sum(chosen_in(word + lane));
      span.first_word += __popc(__ballot_sync(ALL_LANES, through <= low));
      span.end_word += __popc(__ballot_sync(ALL_LANES, through <= high));
      before = __shfl_sync(ALL_LANES, through, 31);
    }
    span.end_word = min(span.end_word, p.words());
  }

 public:
  __device__ explicit SparseTileScheduler(const Problem& p) : p(p) {}

  // False once all are drawn. Otherwise the work tile's partial is free, or holds its splits so
  // far.
  __device__ bool fetch_next_work(WorkTile& work, Span& span) {
    const int lane = threadIdx.x % 32;
    int pair, split;
    do {
      // Both counters in one trip to memory. A separate load also makes ptxas 13.0 spill more.
      const u32 seen = lane < COUNTERS ? atomicAdd(p.counters + lane, lane == WORK_FETCHED) : 0;
      const u32 index = __shfl_sync(ALL_LANES, seen, WORK_FETCHED);
      if (!reach(index)) return false;
      if (splits == PACED) wait_for_round(index, __shfl_sync(ALL_LANES, seen, BLOCKS_STARTED));
      started = clock();
      pair = index - first, split = 0;
      if (splits <= 1) break;
      const u32 round = (index - first) / p.band, band = round / splits;
      work.partial = (index - first) % p.band, split = round % splits;
      // The shift keeps the long rows of successive heads from queueing for one partial.
      pair = band * p.band + (work.partial + sequence % 8 * (3 * p.band / 8)) % p.band;
      wait_for_count(p.semaphores + work.partial, (rounds + round) * WARPS);
      if (pair >= p.pairs()) count_for_warp(p.semaphores + work.partial, WARPS);
    } while (pair >= p.pairs());

    const i64 choices = p.choices_of(sequence);
    work.batch = sequence / p.heads, work.head = sequence % p.heads;
    work.key_head = work.head / (p.heads / p.key_heads);
    span.is_first = split == 0, span.is_last = split + 1 >= splits;
#pragma unroll
    for (int group = 0; group < CONSUMERS; ++group) {
      const int place = pair * CONSUMERS + group;
      const int slice =
          p.has_order ? __ldg(p.order + choices * p.pairs() * CONSUMERS + place) : place;
      work.slices[group] = slice;
      span.rows[group] = p.chosen + (choices * p.query_blocks() + p.query_block(slice)) * p.words();
    }
    span.sizes = p.sizes + sequence * p.sizes_step;
    span.first_word = 0, span.end_word = p.words();
    if (splits > 1) narrow(span, split);
    return true;
  }
};

}  // namespace block_sparse
