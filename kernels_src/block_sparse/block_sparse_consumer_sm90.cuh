// A consumer warpgroup's way through its work tiles. A `Format` says how keys and values are
// loaded, and its `Math` does the matmuls and the softmax.
//
// In 16 bits it holds its 64 queries in registers, since shared memory has no bandwidth to spare.
// It starts on a KV tile's scores together with the values of the KV tile before.
#pragma once

#include "block_sparse_output.cuh"
#include "block_sparse_roles_sm90.cuh"
#include "hopper_wgmma.cuh"
#include "warp_softmax.cuh"

namespace block_sparse {

template <class Format> struct Consumer : QueueReader<Format> {
  using Math = typename Format::Math;
  using QueueReader<Format>::group, QueueReader<Format>::arrive, QueueReader<Format>::take_turn,
      QueueReader<Format>::kv;

  const Problem& p;
  const Queries& queries;
  const Format& format;

  __device__ void find_tokens(int slice, int (&tokens)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = slice * SLICE + row_in_slice(r);
      tokens[r] = slice >= p.slices ? -1 : queries.has_tokens ? __ldg(queries.tokens + row) : row;
    }
  }

  // This thread's first four floats in a partial. Its others follow at steps of GROUP_THREADS.
  __device__ float4* partial_at(int partial) const {
    const int first = (partial * CONSUMERS + group) * (DIM / 8 + 1) * GROUP_THREADS;
    return queries.partials + first + threadIdx.x % GROUP_THREADS;
  }

  __device__ void resume(Softmax<DIM>& s, int partial) const {
    const float4* place = partial_at(partial);
    const float4 rows = __ldcs(place);
    s.row_max[0] = rows.x, s.row_max[1] = rows.y, s.row_sum[0] = rows.z, s.row_sum[1] = rows.w;
    load_partial(s.acc_o, place + GROUP_THREADS);
  }

  __device__ void suspend(const Softmax<DIM>& s, int partial) const {
    float4* place = partial_at(partial);
    __stcs(place, float4{s.row_max[0], s.row_max[1], s.row_sum[0], s.row_sum[1]});
    store_partial(s.acc_o, place + GROUP_THREADS);
  }

  // Takes `turn` on to the work tile's last, or to one that must start afresh. True for the last.
  __device__ bool run_ahead(Math& math, Turn& turn, Turn& next) {
#pragma unroll 1
    while (!turn.is(Turn::ENDS_WORK)) {
      const Turn previous = turn;
      turn = next;
      math.start_next(kv(previous), kv(turn));
      if (!turn.is(Turn::ENDS_WORK)) next = take_turn();  // while the tensor cores work
      const bool fits = math.softmax_next(kv(previous), kv(turn), group);
      arrive(previous, Step::VALUES_USED);
      if (!fits) return false;
      arrive(turn, Step::KEYS_USED);
    }
    return true;
  }

  __device__ void attend(Turn turn) {
    Math math;
    {
      const WorkTile& work = kv(turn).step().work;
      if (turn.is(Turn::RESUMES)) resume(math, work.partial);
      if (kv(turn).has_keys()) math.expect_weights();
      int tokens[2];
      find_tokens(work.slices[group], tokens);
      math.load_queries(format, work, queries.q.of(work), queries.q.token, tokens, queries.scale,
                        this->rings.extra(), group);
    }
    Turn next = turn.is(Turn::ENDS_WORK) ? turn : take_turn();
    do {
      math.softmax_first(kv(turn));
      arrive(turn, Step::KEYS_USED);
    } while (!run_ahead(math, turn, next));

    const WorkTile work = kv(turn).step().work;
    const int slice = kv(turn).step().work.slices[group];
    math.gemm_last_pv(kv(turn));
    __syncwarp();  // every lane has the work tile before one of them frees its step
    arrive(turn, Step::VALUES_USED);
    if (turn.is(Turn::SUSPENDS)) {
      suspend(math, work.partial);
    } else {
      write(math, work, slice);
    }
    if (turn.is(Turn::RESUMES | Turn::SUSPENDS)) count_for_warp(p.semaphores + work.partial, 1);
  }

  __device__ void write(Math& math, const WorkTile& work, int slice) const {
    const i64 sequence = work.batch * p.heads + work.head;
    int tokens[2];
    find_tokens(slice, tokens);
    float inverse[2], shares[2] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = math.checked_sum(r);
      inverse[r] = total == 0 ? 0 : __fdividef(1, total);
      const float log_sum = math.logit_base(r) + __log2f(total);
      const i64 place = (sequence * p.slices + slice) * SLICE + row_in_slice(r);
      if (queries.has_lse && tokens[r] >= 0 && threadIdx.x % 4 == 0) {
        queries.lse[place] = log_sum * queries.lse_factor;
      }
      if (queries.has_tail && tokens[r] >= 0) shares[r] = queries.tail_share(place, log_sum);
    }
    math.normalise(format, work, inverse);
    const auto block = [&] { return sequence * p.query_blocks() + p.query_block(slice); };
    queries.store(math.acc_o, work, block, tokens, shares);
  }

  __device__ void attend_all() {
    for (Turn turn = take_turn(); !turn.is(Turn::STOP); turn = take_turn()) attend(turn);
  }
};

}  // namespace block_sparse
