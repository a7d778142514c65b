// Block-sparse attention on Hopper, with video sparse attention's coarse term in its epilogue.
//
// Blocks are persistent. One warp plans slabs of KEYS real keys (block_sparse_plan.cuh), one loads
// their keys and one their values, each into a ring of its own. Two warpgroups take 64 queries each,
// and hold them in registers, since shared memory has no bandwidth to spare. A group runs a slab's
// softmax while the tensor cores add the values of the slab before.
//
// K and V are [batch, heads, blocks, rows, DIM]. The other tensors have strides for batch, head and
// token, and with `has_tokens` the query in row i is token `tokens[i]`, or none if that is negative.
#include "block_sparse_plan.cuh"
#include "hopper_rows.cuh"
#include "hopper_softmax.cuh"

namespace block_sparse {

constexpr int PANELS = DIM / ROW_ELEMENTS;
constexpr int PANEL_BYTES = KEYS * ROW_BYTES;
constexpr int SLAB_BYTES = PANELS * PANEL_BYTES;
constexpr int BUFFERS = (JITKERN_SHARED_BYTES - Queue::DEPTH * sizeof(Step)) / SLAB_BYTES;
constexpr int KEY_BUFFERS = BUFFERS / 2, VALUE_BUFFERS = BUFFERS - KEY_BUFFERS;
static_assert(KEY_BUFFERS > GROUPS && VALUE_BUFFERS > GROUPS && BUFFERS < Queue::DEPTH);

constexpr int GROUP_REGISTERS = 224, LOADER_REGISTERS = 56;

template <int Count> struct Buffers {
  u32 base;

  __device__ u32 operator[](u32 position) const { return base + position % Count * SLAB_BYTES; }
};

template <int Count>
__device__ inline void load_slabs(Queue queue, Buffers<Count> buffers, int landed, int used,
                                  const jitkern::TensorMap& tall, const jitkern::TensorMap& small) {
  for (u32 position = 0;; ++position) {
    queue.wait(position, Step::PLANNED);
    const Step& step = queue[position];
    if (step.flags & Step::STOP) return;
    const int batch = step.job.batch, head = step.key_head, tall_slots = step.tall_slots;
    if (position >= Count) queue.wait(position - Count, used);
    const Barrier barrier = queue.barrier(position, landed);
    barrier.arrive_expecting(SLAB_BYTES);
    const auto load = [&](const jitkern::TensorMap& map, int slot) {
      const Piece piece = step.pieces[slot];
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        load_box(buffers[position] + panel * PANEL_BYTES + slot * SHORT * ROW_BYTES, map, barrier,
                 panel * ROW_ELEMENTS, piece.row, piece.block, head, batch);
      }
    };
#pragma unroll 1
    for (int slot = 0; slot < tall_slots; slot += TALL / SHORT) load(tall, slot);
#pragma unroll 1
    for (int slot = tall_slots; slot < SLOTS; ++slot) load(small, slot);
  }
}

template <class Element> struct Strided {
  Element* base;
  i64 batch, head, token;

  __device__ Element* of(const Job& job) const { return base + job.batch * batch + job.head * head; }
};

struct Queries {
  Strided<const T> q, gate;
  Strided<T> out;
  float* lse;
  const float* coarse;
  const int* tokens;
  bool has_lse, has_coarse, has_gate, has_tokens;
  float scale;
};

struct Group {
  using Rows = u32[DIM / 4];
  using Scores = float[KEYS / 2];
  using Weights = u32[KEYS / 4];

  struct Turn {
    u32 position, flags;
  };

  const Problem& p;
  const Queries& queries;
  Queue queue;
  Buffers<KEY_BUFFERS> keys;
  Buffers<VALUE_BUFFERS> values;
  int group;

  __device__ void announce(u32 position, int event) const {
    queue.barrier(position, event).arrive_for_warp();
  }

  // This group's first step from `position` on.
  __device__ Turn find_turn(u32 position) const {
#pragma unroll 1
    for (;; ++position) {
      queue.wait(position, Step::PLANNED);
      const u32 flags = __shfl_sync(ALL_LANES, queue[position].flags, 0);
      if (flags & (Step::for_group(group) | Step::STOP)) return {position, flags};
      announce(position, Step::KEYS_USED);
      announce(position, Step::VALUES_USED);
    }
  }

  __device__ bool ends(Turn turn) const { return turn.flags & Step::ends_group(group); }

  __device__ void start_scores(Scores& scores, Rows& q, u32 position) const {
    queue.wait(position, Step::KEYS_LANDED);
    const Operand k = Operand::at(keys[position]);
    begin_products();
    multiply<T, KEYS, true, false>(scores, q, k);
#pragma unroll
    for (int step = 1; step < DIM / 16; ++step) {
      multiply<T, KEYS, true>(scores, q + 4 * step, k.plus(step / 4 * PANEL_BYTES + step % 4 * 32));
    }
    commit_products();
  }

  __device__ void start_values(Softmax<DIM>& softmax, Weights& weights, u32 position) const {
    queue.wait(position, Step::VALUES_LANDED);
    const Operand v = Operand::at(values[position], PANEL_BYTES);
    begin_products();
#pragma unroll
    for (int step = 0; step < KEYS / 16; ++step) {
      multiply<T, DIM>(softmax.out, weights + 4 * step, v.plus(step * 16 * ROW_BYTES));
    }
    commit_products();
  }

  __device__ void finish_values(Softmax<DIM>& softmax, Weights& weights, u32 position) const {
    wait_for_products();
    pin(softmax.out);
    pin(weights);
    announce(position, Step::VALUES_USED);
  }

  __device__ void hide_overhang(Scores& scores, const Step& step) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int row = step.pieces[slot].row + 2 * int(threadIdx.x % 4);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (row + i / 4 * 8 + i % 2 < 0) scores[8 * slot + i] = minus_infinity();
      }
    }
  }

  // Turns finished scores into weights in place. True if `out` is then due to shrink.
  __device__ bool weigh(Softmax<DIM>& softmax, Scores& scores, Turn turn,
                        float (&shrink)[2]) const {
    pin(scores);
    announce(turn.position, Step::KEYS_USED);
    if (turn.flags & Step::MASKED) hide_overhang(scores, queue[turn.position]);
    float top[2], scale = queries.scale;
    const bool outgrown = softmax.outgrown(scores, scale, top);
    if (outgrown) {
      softmax.raise_reference(top, shrink);
      scale = softmax.scale_if_huge(scores, scale, top);
    }
#pragma unroll
    for (int i = 0; i < KEYS / 2; i += 2) {
      const float2 pair = softmax.weigh_pair(scores, i, scale);
      scores[i] = pair.x, scores[i + 1] = pair.y;
    }
    pin(scores);
    return outgrown;
  }

  template <int N> __device__ static void narrow(const float (&wide)[2 * N], u32 (&pairs)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) pairs[i] = pack<T>(wide[2 * i], wide[2 * i + 1]);
    pin(pairs);
  }

  __device__ void find_tokens(const Job& job, int (&tokens)[2]) const {
    const int slice = job.first_slice + group;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = slice * SLICE + threadIdx.x / 32 % 4 * 16 + fresh_lane() / 4 + 8 * r;
      tokens[r] = slice >= p.slices ? -1 : queries.has_tokens ? __ldg(queries.tokens + row) : row;
    }
  }

  // Returns the position after the job's last for this group.
  __device__ u32 attend(Turn turn) const {
    Rows q;
    {
      const Job job = queue[turn.position].job;
      int tokens[2];
      find_tokens(job, tokens);
      load_rows(q, queries.q.of(job), queries.q.token, tokens);
    }
    Softmax<DIM> softmax;
    Scores scores;
    Weights weights;
    float shrink[2];
    pin(q);
    start_scores(scores, q, turn.position);
    Turn next = ends(turn) ? turn : find_turn(turn.position + 1);
    wait_for_products();
    weigh(softmax, scores, turn, shrink);
    narrow(scores, weights);

#pragma unroll 1
    while (!ends(turn)) {
      const u32 previous = turn.position;
      turn = next;
      pin(softmax.out);
      start_scores(scores, q, turn.position);
      start_values(softmax, weights, previous);
      wait_for_products<1>();
      const bool outgrown = weigh(softmax, scores, turn, shrink);
      // This branch also keeps ptxas from moving the wait below in front of the exponentials.
      if (!ends(turn)) next = find_turn(turn.position + 1);
      finish_values(softmax, weights, previous);
      if (outgrown) softmax.shrink_out(shrink);
      narrow(scores, weights);
    }

    const Job job = queue[turn.position].job;
    pin(softmax.out);
    start_values(softmax, weights, turn.position);
    __syncwarp();  // every lane has the job before one of them frees its step
    finish_values(softmax, weights, turn.position);
    write(softmax, job);
    return turn.position + 1;
  }

  __device__ void write(Softmax<DIM>& softmax, const Job& job) const {
    const i64 sequence = job.batch * p.heads + job.head;
    int tokens[2];
    find_tokens(job, tokens);
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = softmax.total(r);
      inverse[r] = total == 0 ? 0 : __fdividef(1, total);
      if (queries.has_lse && tokens[r] >= 0 && threadIdx.x % 4 == 0) {
        queries.lse[sequence * p.slices * SLICE + tokens[r]] =
            (softmax.reference[r] + __log2f(total)) * 0.69314718f;
      }
    }
    softmax.shrink_out(inverse);
    Rows rows;
    if (queries.has_coarse) {
      if (queries.has_gate) load_rows(rows, queries.gate.of(job), queries.gate.token, tokens);
      const i64 block = sequence * (p.query_block(p.slices) + 1) +
                        p.query_block(job.first_slice + group);
      const float2* coarse = reinterpret_cast<const float2*>(queries.coarse + block * DIM);
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) {
        const float2 term = __ldg(coarse + i / 2 * 4 + threadIdx.x % 4);
        const float2 gate = queries.has_gate ? unpack<T>(rows[i]) : float2{1, 1};
        softmax.out[2 * i] = fmaf(term.x, gate.x, softmax.out[2 * i]);
        softmax.out[2 * i + 1] = fmaf(term.y, gate.y, softmax.out[2 * i + 1]);
      }
    }
    narrow(softmax.out, rows);
    store_rows(rows, queries.out.of(job), queries.out.token, tokens);
  }

  __device__ void attend_all() const {
    for (Turn turn = find_turn(0); !(turn.flags & Step::STOP);) turn = find_turn(attend(turn));
  }
};

__global__ void __launch_bounds__(JITKERN_THREADS, 1) block_sparse_attention(
    const T* q, const T* gate, T* out, float* lse, const float* coarse, const int* tokens,
    int has_lse, int has_coarse, int has_gate, int has_tokens,
    int heads, int heads_per_key, int query_rows, int block_size, float scale,
    i64 q_batch, i64 q_head, i64 q_token, i64 gate_batch, i64 gate_head, i64 gate_token,
    i64 out_batch, i64 out_head, i64 out_token,
    const __grid_constant__ jitkern::TensorMap k_tall,
    const __grid_constant__ jitkern::TensorMap k_short,
    const __grid_constant__ jitkern::TensorMap v_tall,
    const __grid_constant__ jitkern::TensorMap v_short,
    const int* chosen, i64 chosen_batch, i64 chosen_head, const int* sizes, int key_blocks,
    int batch_size, int* jobs_drawn) {
  extern __shared__ __align__(1024) char memory[];
  const Buffers<KEY_BUFFERS> keys{u32(__cvta_generic_to_shared(memory))};
  const Buffers<VALUE_BUFFERS> values{keys.base + KEY_BUFFERS * SLAB_BYTES};
  const Queue queue{reinterpret_cast<Step*>(memory + BUFFERS * SLAB_BYTES)};
  queue.init();
  fence_async_proxy();
  __syncthreads();

  const Problem p{batch_size, heads, heads_per_key, query_rows / SLICE, key_blocks, block_size,
                  sizes, reinterpret_cast<const u32*>(chosen), chosen_batch, chosen_head};
  const int warp = warp_index();
  if (warp / 4 == GROUPS) {
    shrink_registers<LOADER_REGISTERS>();
    const bool leader = threadIdx.x % 32 == 0;
    if (warp % 4 == 0) {
      Planner(p, queue).plan_all(reinterpret_cast<u32*>(jobs_drawn));
    } else if (warp % 4 == 1 && leader) {
      load_slabs(queue, keys, Step::KEYS_LANDED, Step::KEYS_USED, k_tall, k_short);
    } else if (warp % 4 == 2 && leader) {
      load_slabs(queue, values, Step::VALUES_LANDED, Step::VALUES_USED, v_tall, v_short);
    }
  } else {
    grow_registers<GROUP_REGISTERS>();
    const Queries queries{{q, q_batch, q_head, q_token},
                          {gate, gate_batch, gate_head, gate_token},
                          {out, out_batch, out_head, out_token},
                          lse, coarse, tokens,
                          has_lse != 0, has_coarse != 0, has_gate != 0, has_tokens != 0, scale};
    Group{p, queries, queue, keys, values, warp / 4}.attend_all();
  }
}

}  // namespace block_sparse
