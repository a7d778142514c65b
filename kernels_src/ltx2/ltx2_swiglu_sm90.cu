// SwiGLU of width 256 on Hopper, with the 1024 hidden activations never leaving the registers.
//
// A block takes 128 rows at a time, 64 for each of two consumer warpgroups, and walks the hidden
// units in chunks of 64. A producer streams the weights through a ring, three stages to a chunk:
// gate and up rows for the first 128 channels, the same for the rest, and the chunk's columns of
// down. The consumers ping-pong at the tensor cores, so that one's activation hides behind the
// other's products.
//
// Every sum runs over k in ascending order in one fp32 accumulator, and the self-check shows
// whether cuBLAS's does too.
#include "hopper_tile_scheduler.cuh"
#include "hopper_wgmma.cuh"
#include "warp_rows.cuh"

namespace swiglu {

using namespace hopper;

constexpr int WIDTH = 256, HIDDEN = 4 * WIDTH, CHUNK = 64, CHUNKS = HIDDEN / CHUNK;
constexpr int CONSUMERS = 2, GROUP_ROWS = 64, STAGES = 5;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;

// A panel is 64 rows of 64 elements. Four make up a group's input, and also a stage.
constexpr int PANEL_BYTES = 64 * ROW_BYTES, STAGE_BYTES = 4 * PANEL_BYTES;
constexpr int STEP_BYTES = 32;  // the 16 elements of a row that one product takes
constexpr int BUFFER_BYTES = (CONSUMERS + STAGES) * STAGE_BYTES;

// A tile takes many more stages than the ring has, so the producer is at most one draw ahead.
using Queue = WorkQueue<2>;
constexpr int QUEUE_AT = BUFFER_BYTES + Ring<STAGES>::BARRIER_BYTES + 16 * CONSUMERS;

static_assert(ROWS == CONSUMERS * GROUP_ROWS && JITKERN_THREADS == (CONSUMERS + 1) * GROUP_THREADS);
static_assert(JITKERN_SHARED_BYTES >= QUEUE_AT + Queue::BYTES);

struct Shared {
  u32 base;
  Queue queue;

  __device__ u32 input(int group) const { return base + group * STAGE_BYTES; }
  __device__ u32 stage(u32 position) const { return input(CONSUMERS + ring().stage(position)); }
  __device__ Ring<STAGES> ring() const { return {base + BUFFER_BYTES}; }
  __device__ Barrier landed(int group) const {
    return {base + BUFFER_BYTES + Ring<STAGES>::BARRIER_BYTES + 16 * group};
  }
  __device__ Barrier turn(int group) const { return {landed(group).address + 8}; }
};

struct Problem {
  const jitkern::TensorMap &x, &gate, &up, &down;
  T* out;
  long long out_batch;
  u32 tiles, tiles_per_batch;
};

__device__ inline void load_panel(u32 to, const jitkern::TensorMap& map, Barrier landed, int column,
                                  int row, int batch = 0) {
  tma_load(to, map, landed, column, row, batch, 0, 0);
}

// In the order in which the consumers need them. A whole warp runs this, which keeps the loop in
// uniform registers, and the issue slots free for the warps that compute.
__device__ inline void stream_weights(const Problem& p, const TileScheduler& scheduler,
                                      const Shared& shared) {
  const auto ring = shared.ring();
  const bool is_leader = threadIdx.x % 32 == 0;
  u32 position = 0;
#pragma unroll 1
  for (u32 tile = blockIdx.x, round = 0; tile < p.tiles; ++round) {
    // The next. The ring's stages hide the draw's latency.
    tile = __reduce_or_sync(ALL_LANES, is_leader ? scheduler.fetch_next_work() : 0);
#pragma unroll 1
    for (int unit = 0; unit < HIDDEN; unit += CHUNK) {
#pragma unroll
      for (int part = 0; part < 3; ++part, ++position) {
        ring.wait_empty(position);
        if (!elect_one()) continue;
        const Barrier full = ring.full(position);
        const u32 stage = shared.stage(position);
        full.arrive_expecting(STAGE_BYTES);
#pragma unroll
        for (int panel = 0; panel < 4; ++panel) {
          const u32 to = stage + panel * PANEL_BYTES;
          if (part == 2) {
            load_panel(to, p.down, full, unit, 64 * panel);
          } else {
            load_panel(to, panel % 2 ? p.up : p.gate, full, 128 * part + 64 * (panel / 2), unit);
          }
        }
      }
    }
    if (is_leader) shared.queue.put(round, tile);
  }
}

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// `F.silu`, which is x / (1 + expf(-x)), with a division that does not branch. Scaling keeps the
// reciprocal of a huge divisor from being flushed. The correction is NaN only where the first
// quotient is already right: for an infinite or NaN operand.
__device__ inline float silu(float x) {
  const float divisor = 1.0f + expf(-x);
  const float inverse = 0.25f * reciprocal(0.25f * divisor);
  const float quotient = x * inverse;
  const float corrected = fmaf(fmaf(-divisor, quotient, x), inverse, quotient);
  return corrected == corrected ? corrected : quotient;
}

struct Consumer {
  const Problem& p;
  const Shared shared;
  const int group, warp;

  u32 position = 0;
  u32 turn_parity = group == 0;  // a new barrier lets parity 1 pass, so group 0 goes first
  float gate_up[CHUNK];          // 64 x 128: a chunk's gate columns, then its up columns
  u32 hidden[CHUNK / 4];         // 64 x 64, in bf16
  float out[WIDTH / 2];          // 64 x 256

  __device__ int first_row(u32 tile) const {
    return tile % p.tiles_per_batch * ROWS + group * GROUP_ROWS;
  }

  __device__ void request_input(u32 tile) const {
    if (tile >= p.tiles || threadIdx.x % GROUP_THREADS) return;
    shared.landed(group).arrive_expecting(STAGE_BYTES);
#pragma unroll
    for (int panel = 0; panel < 4; ++panel) {
      load_panel(shared.input(group) + panel * PANEL_BYTES, p.x, shared.landed(group), 64 * panel,
                 first_row(tile), tile / p.tiles_per_batch);
    }
  }

  __device__ Descriptor next_stage() {
    shared.ring().wait_full(position);
    return Descriptor::at(shared.stage(position++));
  }

  __device__ void start_down() {
    const Descriptor weights = next_stage();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma_rs<T, WIDTH, true>(out, hidden + 4 * step, weights.plus(step * STEP_BYTES));
    }
    wgmma_commit();
  }

  __device__ void start_gate_up(int half) {
    const Descriptor weights = next_stage();
    const Descriptor input = Descriptor::at(shared.input(group) + half * 2 * PANEL_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const int panel = step / 4, within = step % 4 * STEP_BYTES;
      const Descriptor a = input.plus(panel * PANEL_BYTES + within);
      const Descriptor b = weights.plus(panel * 2 * PANEL_BYTES + within);
      half || step ? wgmma_ss<T, true>(gate_up, a, b) : wgmma_ss<T, false>(gate_up, a, b);
    }
    wgmma_commit();
  }

  // Frees the last stage taken but `Running`, once its products are done.
  template <int Running> __device__ void retire() {
    wgmma_wait<Running>();
    shared.ring().release(position - 1 - Running);
  }

  // Unless the wait for a turn needs the activation's results, ptxas moves the activation behind
  // it, where the tensor cores would stand idle. It cannot know that `tiles` is below 2^31.
  __device__ u32 zero_after_activation() const {
    u32 bits = p.tiles >> 31;
#pragma unroll
    for (u32 pair : hidden) bits &= pair;
    return bits;
  }

  // Adds the last chunk's share to the output, and projects the next chunk.
  template <bool Down, bool GateUp> __device__ void take_turn() {
    if constexpr (Down) fence_operand(hidden), fence_operand(out);
    shared.turn(group).wait(turn_parity | (Down ? zero_after_activation() : 0));
    turn_parity ^= 1;
    if constexpr (Down) start_down();
    if constexpr (GateUp) {
      start_gate_up(0);
      if constexpr (Down) retire<1>();
      start_gate_up(1);
    }
    shared.turn(1 - group).arrive_for_warp();
    if constexpr (GateUp) retire<1>();
    retire<0>();
    if constexpr (Down) fence_operand(hidden), fence_operand(out);
    if constexpr (GateUp) fence_operand(gate_up);
  }

  __device__ void activate() {
#pragma unroll
    for (int i = 0; i < CHUNK / 4; ++i) {
      const u32 gate = pack<T>(gate_up[2 * i], gate_up[2 * i + 1]);
      const u32 up = pack<T>(gate_up[CHUNK / 2 + 2 * i], gate_up[CHUNK / 2 + 2 * i + 1]);
      const float2 rounded = unpack<T>(gate);
      hidden[i] = multiply_pairs(pack<T>(silu(rounded.x), silu(rounded.y)), up);
    }
  }

  __device__ void store(u32 tile) const {
    u32 rows[WIDTH / 4];
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) rows[i] = pack<T>(out[2 * i], out[2 * i + 1]);
    const int row = 16 * warp + fresh_lane() / 4;
    const long long first = first_row(tile);
    store_rows(rows, p.out + tile / p.tiles_per_batch * p.out_batch + first * WIDTH, WIDTH,
               {row, row + 8});
  }

  __device__ void run() {
    request_input(blockIdx.x);
#pragma unroll 1
    for (u32 tile = blockIdx.x, round = 0; tile < p.tiles; ++round) {
      shared.landed(group).wait(round & 1);
      take_turn<false, true>();
#pragma unroll
      for (float& sum : out) sum = 0;
#pragma unroll 1
      for (int chunk = 1; chunk < CHUNKS; ++chunk) {
        activate();
        take_turn<true, true>();
      }
      sync_group(group);
      const u32 next = shared.queue.get_for_warp(round);
      request_input(next);
      __syncwarp();
      activate();
      take_turn<true, false>();
      store(tile);
      tile = next;
    }
  }
};

// `x` is [1, 1, B, rows, 256], with whole tiles of rows. The output's rows are dense.
__global__ void __launch_bounds__(JITKERN_THREADS, 1) swiglu(
    const __grid_constant__ jitkern::TensorMap x, const __grid_constant__ jitkern::TensorMap gate,
    const __grid_constant__ jitkern::TensorMap up, const __grid_constant__ jitkern::TensorMap down,
    T* out, long long out_batch, int tiles, int tiles_per_batch, int* counter) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{u32(__cvta_generic_to_shared(memory)), {memory + QUEUE_AT}};
  const Problem problem{x, gate, up, down, out, out_batch, u32(tiles), u32(tiles_per_batch)};
  shared.ring().init(1, 4 * CONSUMERS);
  shared.queue.init();
  if (threadIdx.x < CONSUMERS) {
    shared.landed(threadIdx.x).init(1);
    shared.turn(threadIdx.x).init(4);
  }
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == CONSUMERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    const TileScheduler scheduler{counter, u32(tiles), gridDim.x};
    if (warp % 4 == 0) stream_weights(problem, scheduler, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{problem, shared, warp / 4, warp % 4}.run();
  }
}

}  // namespace swiglu
