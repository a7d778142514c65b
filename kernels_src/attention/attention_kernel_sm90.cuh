// Dense attention on Hopper. attention_sm90.cu and attention_8bit_sm90.cu each end with this file,
// after they define a `Format`, the parameters that end the kernel's list, and their names.
#pragma once

#include "attention_consumer_sm90.cuh"
#include "attention_producer_sm90.cuh"

namespace attention {

constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 160;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 24 : 32;

__global__ void __launch_bounds__(JITKERN_THREADS, 1) attention(
    const __grid_constant__ jitkern::TensorMap q, T* out, float* lse, int has_lse, int batch_size,
    int heads, int key_heads, int queries, int keys, int head_size, int is_causal, float scale,
    i64 out_batch, i64 out_head, i64 out_token,
    const int* tiles, const int* counts, const float* biases, int has_mask, int mask_batch,
    int mask_head, int groups, int query_tiles, int* counter, FORMAT_PARAMETERS) {
  extern __shared__ __align__(1024) char memory[];
  const Problem p{heads, key_heads, queries, keys, head_size, groups, query_tiles, is_causal != 0,
                  has_mask != 0, tiles, counts, biases, mask_batch, mask_head};
  const Format format{p, FORMAT_ARGUMENTS};
  const Shared<Format> shared{memory};
  if (threadIdx.x == CONSUMERS * GROUP_THREADS) prefetch_map(q), format.prefetch_maps();
  shared.init(groups);
  fence_async_proxy();
  __syncthreads();

  const int warp = warp_index();
  if (warp / 4 == CONSUMERS) {
    shrink_registers<PRODUCER_REGISTERS>();
    const TileScheduler scheduler{counter, u32(batch_size * heads * query_tiles), gridDim.x};
    if (warp % 4 == 0) Producer<Format>{p, format, shared}.load_all(q, scheduler);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    const Results results{{out, out_batch, out_head, out_token}, lse, has_lse != 0};
    if (warp / 4 >= groups) return;
    Consumer<Format>{p, format, shared, results, scale, warp / 4}.attend_all();
  }
}

}  // namespace attention
