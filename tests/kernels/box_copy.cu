#include <cuda/barrier>
#include <cuda/ptx>

// Copies the box at (row, 0) to `out` as it lies in shared memory, swizzle and all.
__global__ void box_copy(const __grid_constant__ jitkern::TensorMap source, T* out, int row) {
  __shared__ alignas(1024) T box[ROWS * 64];
  __shared__ cuda::std::uint64_t arrived;
  namespace ptx = cuda::ptx;
  ptx::mbarrier_init(&arrived, 1);
  ptx::fence_proxy_async();
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &arrived,
                                 sizeof box);
  int corner[] = {0, row};
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, &source, corner, &arrived);
  while (!ptx::mbarrier_try_wait_parity(&arrived, 0)) {}
  for (int i = 0; i < ROWS * 64; ++i) out[i] = box[i];
}
