// A convolution of 3 x 3 pixels and any depth on Hopper, as an implicit GEMM with channels last.
//
// A work tile is a patch of one frame, 16 pixels wide, and COLUMNS output channels. A producer
// loads the patch with its halo, 64 bytes of channels of one input frame at a time, and TMA's zeros
// are the padding. All nine taps read that one copy. Each consumer warp owns ROWS rows of the
// patch, and takes them into registers, where a row serves the three taps of a column.
//
// Floats are multiplied as TF32. The pixels are rounded here, and the weights must have been.
#include "hopper_tile_scheduler.cuh"
#include "hopper_wgmma.cuh"
#include "warp_rows.cuh"

namespace conv {

using namespace hopper;

constexpr bool IS_TF32 = sizeof(T) == 4;
constexpr int TAPS = 3, PIXEL_BYTES = CHUNK * sizeof(T), STEP_BYTES = PIXEL_BYTES / 2;
constexpr int WIDTH = 16, HEIGHT = 4 * CONSUMERS * ROWS, PITCH = WIDTH + TAPS - 1;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160;

constexpr int HALO_BYTES = HALO_ROWS * PITCH * PIXEL_BYTES, HALO_STAGES = 3;
constexpr int HALO_STRIDE = (HALO_BYTES + 1023) / 1024 * 1024;
// A stage of weights is one column of taps.
constexpr int TAP_BYTES = COLUMNS * PIXEL_BYTES, WEIGHT_BYTES = TAPS * TAP_BYTES;
constexpr int WEIGHTS_AT = HALO_STAGES * HALO_STRIDE, RINGS_AT = JITKERN_SHARED_BYTES - 1024;
constexpr int WEIGHT_STAGES = (RINGS_AT - WEIGHTS_AT) / WEIGHT_BYTES;

// Each work tile takes a stage of the halos' ring, which so limits how far the producer is ahead.
using Queue = WorkQueue<2 * HALO_STAGES + 2>;
using Weights = SwizzledDescriptor<PIXEL_BYTES>;
constexpr int QUEUE_AT = RINGS_AT + Ring<HALO_STAGES + WEIGHT_STAGES>::BARRIER_BYTES;

static_assert(JITKERN_THREADS == (CONSUMERS + 1) * GROUP_THREADS && WEIGHT_STAGES >= TAPS);
static_assert(PIXEL_BYTES == 64 && HALO_ROWS == HEIGHT + TAPS - 1);
static_assert(JITKERN_SHARED_BYTES >= QUEUE_AT + Queue::BYTES);

struct Shared {
  u32 base;
  Queue queue;

  __device__ Ring<HALO_STAGES> halo_ring() const { return {base + RINGS_AT}; }
  __device__ Ring<WEIGHT_STAGES> weight_ring() const {
    return {base + RINGS_AT + Ring<HALO_STAGES>::BARRIER_BYTES};
  }
  __device__ u32 halo(u32 position) const {
    return base + halo_ring().stage(position) * HALO_STRIDE;
  }
  __device__ u32 weights(u32 position) const {
    return base + WEIGHTS_AT + weight_ring().stage(position) * WEIGHT_BYTES;
  }
};

struct Tile {
  int channel, frame, left, top, batch;
};

struct Problem {
  const jitkern::TensorMap &x, &weight;
  T* out;
  int frames, height, width, channels, depth, chunks;
  u32 tiles;

  // Channels and then frames vary fastest, so that tiles that read the same pixels run together.
  __device__ Tile tile(u32 work) const {
    const auto next = [&](u32 length, u32 side) {
      const u32 count = (length + side - 1) / side, place = work % count;
      work /= count;
      return int(place * side);
    };
    const int channel = next(channels, COLUMNS), frame = next(frames, 1);
    const int left = next(width, WIDTH), top = next(height, HEIGHT);
    return {channel, frame, left, top, int(work)};
  }
};

__device__ inline void produce(const Problem& p, const TileScheduler& scheduler,
                               const Shared& shared) {
  const bool is_leader = threadIdx.x % 32 == 0;
  u32 position = 0;
#pragma unroll 1
  for (u32 work = blockIdx.x, round = 0; work < p.tiles; ++round) {
    const Tile tile = p.tile(work);
    work = __reduce_or_sync(ALL_LANES, is_leader ? scheduler.fetch_next_work() : 0);
    if (is_leader) shared.queue.put(round, work);
#pragma unroll 1
    for (int frame = 0; frame < p.depth; ++frame) {
#pragma unroll 1
      for (int chunk = 0; chunk < p.chunks; ++chunk, ++position) {
        shared.halo_ring().wait_empty(position);
        if (elect_one()) {
          const Barrier full = shared.halo_ring().full(position);
          full.arrive_expecting(HALO_BYTES);
          tma_load(shared.halo(position), p.x, full, chunk * CHUNK, tile.left - 1, tile.top - 1,
                   tile.frame + frame, tile.batch);
        }
#pragma unroll 1
        for (int column = 0; column < TAPS; ++column) {
          const u32 stage = TAPS * position + column;
          shared.weight_ring().wait_empty(stage);
          if (!elect_one()) continue;
          const Barrier full = shared.weight_ring().full(stage);
          full.arrive_expecting(WEIGHT_BYTES);
          tma_load(shared.weights(stage), p.weight, full, chunk * CHUNK, tile.channel, 0, column,
                   frame);
        }
      }
    }
  }
}

__device__ inline void round_to_tf32(u32 (&fragment)[4]) {
#pragma unroll
  for (u32& bits : fragment) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__int_as_float(bits)));
  }
  fence_operand(fragment);
}

// A warp's 16 pixels of one line. `xs` are this thread's two, and a negative one is left out.
template <class Element>
__device__ inline void store_line(const float (&sums)[COLUMNS / 2], Element* line, int stride,
                                  const int (&xs)[2], int channels) {
  if constexpr (IS_TF32) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) {
      const int x = xs[i % 2], channel = i / 2 * 8 + threadIdx.x % 4 * 2;
      float2* const pair = reinterpret_cast<float2*>(line + i64(x) * stride + channel);
      if (x >= 0 && i / 2 * 8 < channels) __stcs(pair, float2{sums[2 * i], sums[2 * i + 1]});
    }
  } else {
    u32 pairs[COLUMNS / 4];
    pack_all<Element>(sums, pairs);
    store_rows(pairs, line, stride, xs, channels);
  }
}

struct Consumer {
  const Problem& p;
  const Shared shared;
  const int first_row;  // of this warp, in the patch

  u32 position = 0;
  float sums[ROWS][COLUMNS / 2];
  u32 pixels[2][ROWS + TAPS - 1][4];  // one step's are loaded while the other's are multiplied

  // Starts the products of one column of taps with half of a chunk.
  template <int Step> __device__ void multiply(int column) {
    const u32 lane = fresh_lane(), stage = TAPS * position + column;
#pragma unroll
    for (int row = 0; row < ROWS + TAPS - 1; ++row) {
      const int pixel = (first_row + row) * PITCH + column + lane % 16;
      const u32 offset = swizzled<PIXEL_BYTES>(pixel, 2 * Step + lane / 16);
      ldmatrix(pixels[Step][row], shared.halo(position) + offset);
    }
    if constexpr (IS_TF32) {
#pragma unroll
      for (auto& row : pixels[Step]) round_to_tf32(row);
    }
    if constexpr (Step == 0) shared.weight_ring().wait_full(stage);
    const Weights weights = Weights::at(shared.weights(stage) + Step * STEP_BYTES);
    wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const Weights b = weights.plus(tap * TAP_BYTES);
        if constexpr (IS_TF32) {
          wgmma_tf32<COLUMNS>(sums[row], pixels[Step][row + tap], b.bits());
        } else {
          wgmma_rs<T, COLUMNS, true>(sums[row], pixels[Step][row + tap], b);
        }
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  __device__ void accumulate() {
#pragma unroll
    for (auto& row : sums) {
#pragma unroll
      for (float& sum : row) sum = 0;
      fence_operand(row);
    }
#pragma unroll 1
    for (int halo = 0; halo < p.depth * p.chunks; ++halo, ++position) {
      shared.halo_ring().wait_full(position);
#pragma unroll 1
      for (int column = 0; column < TAPS; ++column) {
        multiply<0>(column);
        if (halo || column) shared.weight_ring().release(TAPS * position + column - 1);
        multiply<1>(column);
      }
      shared.halo_ring().release(position);
    }
    wgmma_wait();
    shared.weight_ring().release(TAPS * position - 1);
#pragma unroll
    for (auto& row : sums) fence_operand(row);
  }

  __device__ void store(const Tile& tile) const {
    const int left = tile.left + fresh_lane() / 4;
    const i64 frame = i64(tile.batch) * p.frames + tile.frame;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const int y = tile.top + first_row + row;
      const auto place = [&](int x) { return y < p.height && x < p.width ? x : -1; };
      T* const line = p.out + (frame * p.height + y) * p.width * p.channels + tile.channel;
      const int xs[2] = {place(left), place(left + 8)};
      store_line(sums[row], line, p.channels, xs, p.channels - tile.channel);
    }
  }

  __device__ void run() {
#pragma unroll 1
    for (u32 work = blockIdx.x, round = 0; work < p.tiles; ++round) {
      accumulate();
      store(p.tile(work));
      work = shared.queue.get_for_warp(round);
    }
  }
};

// `x` is [B, frames + depth - 1, height, width, inputs], and `weight` [depth, 3 across, 3 down,
// channels, inputs]. `out` is [B, frames, height, width, channels], and dense.
__global__ void __launch_bounds__(JITKERN_THREADS, 1) conv(
    const __grid_constant__ jitkern::TensorMap x, const __grid_constant__ jitkern::TensorMap weight,
    T* out, int frames, int height, int width, int channels, int depth, int inputs, int tiles,
    int* counter) {
  extern __shared__ __align__(1024) char memory[];
  const Shared shared{u32(__cvta_generic_to_shared(memory)), {memory + QUEUE_AT}};
  const int chunks = (inputs + CHUNK - 1) / CHUNK;
  const Problem problem{x, weight, out, frames, height, width, channels, depth, chunks, u32(tiles)};
  shared.halo_ring().init(1, 4 * CONSUMERS);
  shared.weight_ring().init(1, 4 * CONSUMERS);
  shared.queue.init();
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == CONSUMERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp % 4 == 0) produce(problem, {counter, u32(tiles), gridDim.x}, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{problem, shared, warp * ROWS}.run();
  }
}

}  // namespace conv
