// A warpgroup's way through its jobs. A `Format` says how keys and values are loaded, and its
// `Math` how they are multiplied and weighed.
//
// A group holds its 64 queries in registers, since shared memory has no bandwidth to spare. It
// starts on a slab's scores together with the values of the slab before.
#pragma once

#include "block_sparse_roles.cuh"
#include "hopper_rows.cuh"
#include "hopper_softmax.cuh"

namespace block_sparse {

struct Queries {
  Strided<const T> q, gate;
  Strided<T> out, fine;
  float* lse;
  const float* coarse;
  const int* tokens;
  float4* berths;
  bool has_fine, has_lse, has_coarse, has_gate, has_tokens;
  float scale;
};

template <class Format> struct Group : Reader<Format> {
  using Math = typename Format::Math;
  using Reader<Format>::group, Reader<Format>::announce, Reader<Format>::take_turn,
      Reader<Format>::slab;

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

  // This thread's first four floats in a berth. Its others follow at steps of GROUP_THREADS.
  __device__ float4* place_in(int berth) const {
    const int first = (berth * GROUPS + group) * (DIM / 8 + 1) * GROUP_THREADS;
    return queries.berths + first + threadIdx.x % GROUP_THREADS;
  }

  __device__ void resume(Softmax<DIM>& s, int berth) const {
    const float4* place = place_in(berth);
    const float4 rows = __ldcs(place);
    s.reference[0] = rows.x, s.reference[1] = rows.y, s.sum[0] = rows.z, s.sum[1] = rows.w;
    load_sums(s.out, place + GROUP_THREADS);
  }

  __device__ void suspend(const Softmax<DIM>& s, int berth) const {
    float4* place = place_in(berth);
    __stcs(place, float4{s.reference[0], s.reference[1], s.sum[0], s.sum[1]});
    store_sums(s.out, place + GROUP_THREADS);
  }

  // Takes `turn` on to the job's last, or to one that must start afresh. True for the last.
  __device__ bool run_ahead(Math& math, Turn& turn, Turn& next) {
#pragma unroll 1
    while (!turn.is(Turn::ENDS_JOB)) {
      const Turn previous = turn;
      turn = next;
      math.start_next(slab(previous), slab(turn));
      if (!turn.is(Turn::ENDS_JOB)) next = take_turn();  // while the tensor cores work
      const bool weighed = math.weigh_next(slab(previous), slab(turn), group);
      announce(previous, Step::VALUES_USED);
      if (!weighed) return false;
      announce(turn, Step::KEYS_USED);
    }
    return true;
  }

  __device__ void attend(Turn turn) {
    Math math;
    {
      const Job& job = slab(turn).step().job;
      if (turn.is(Turn::RESUMES)) resume(math, job.berth);
      if (slab(turn).has_keys()) math.expect_weights();
      int tokens[2];
      find_tokens(job.slices[group], tokens);
      math.load_queries(format, job, queries.q.of(job), queries.q.token, tokens, queries.scale);
    }
    Turn next = turn.is(Turn::ENDS_JOB) ? turn : take_turn();
    do {
      math.weigh_first(slab(turn));
      announce(turn, Step::KEYS_USED);
    } while (!run_ahead(math, turn, next));

    const Job job = slab(turn).step().job;
    const int slice = slab(turn).step().job.slices[group];
    math.add_last_values(slab(turn));
    __syncwarp();  // every lane has the job before one of them frees its step
    announce(turn, Step::VALUES_USED);
    if (turn.is(Turn::SUSPENDS)) {
      suspend(math, job.berth);
    } else {
      write(math, job, slice);
    }
    if (turn.is(Turn::RESUMES | Turn::SUSPENDS)) count_for_warp(p.visits + job.berth, 1);
  }

  __device__ void write(Math& math, const Job& job, int slice) const {
    const i64 sequence = job.batch * p.heads + job.head;
    int tokens[2];
    find_tokens(slice, tokens);
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = math.checked_total(r);
      inverse[r] = total == 0 ? 0 : __fdividef(1, total);
      if (queries.has_lse && tokens[r] >= 0 && threadIdx.x % 4 == 0) {
        queries.lse[(sequence * p.slices + slice) * SLICE + row_in_slice(r)] =
            (math.logit_base(r) + __log2f(total)) * 0.69314718f;
      }
    }
    math.normalise(format, job, inverse);
    u32 rows[DIM / 4];
    if (queries.has_coarse) {
      if (queries.has_fine) {
        pack_all<T>(math.out, rows);
        store_rows(rows, queries.fine.of(job), queries.fine.token, tokens);
      }
      if (queries.has_gate) load_rows(rows, queries.gate.of(job), queries.gate.token, tokens);
      const i64 block = sequence * p.query_blocks() + p.query_block(slice);
      const float2* coarse = reinterpret_cast<const float2*>(queries.coarse + block * DIM);
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) {
        const float2 term = __ldg(coarse + i / 2 * 4 + threadIdx.x % 4);
        const float2 gate = queries.has_gate ? unpack<T>(rows[i]) : float2{1, 1};
        math.out[2 * i] = fmaf(term.x, gate.x, math.out[2 * i]);
        math.out[2 * i + 1] = fmaf(term.y, gate.y, math.out[2 * i + 1]);
      }
    }
    pack_all<T>(math.out, rows);
    store_rows(rows, queries.out.of(job), queries.out.token, tokens);
  }

  __device__ void attend_all() {
    for (Turn turn = take_turn(); !turn.is(Turn::STOP); turn = take_turn()) attend(turn);
  }
};

}  // namespace block_sparse
