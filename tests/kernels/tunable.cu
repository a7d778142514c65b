__global__ void triple(const T* x, T* out, int n) {
  int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) out[i] = 3 * x[i];
}
