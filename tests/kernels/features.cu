#include <cooperative_groups.h>
#include <cuda/std/cstdint>

__global__ void echo(double* out, const float* x, bool flag, int small, cuda::std::int64_t large,
                     float real, unsigned long long huge) {
  double values[] = {x[0], double(flag), double(small), double(large), real, double(huge)};
  for (int i = 0; i < 6; ++i) out[i] = values[i];
}

__global__ void write_far_away(int* out) { out[1ll << 40] = 1; }

#if __CUDA_ARCH__ >= 900
// Each block reads what its neighbour in the cluster left at the far end of its shared memory.
__global__ void swap_in_cluster(int* out) {
  extern __shared__ int shared[];
  auto cluster = cooperative_groups::this_cluster();
  int* last = shared + JITKERN_SHARED_BYTES / 4 - 1;
  *last = blockIdx.x;
  cluster.sync();
  out[blockIdx.x] = *cluster.map_shared_rank(last, cluster.block_rank() ^ 1);
  cluster.sync();
}
#endif
