#include "value.cuh"

__global__ void fill(T* out, float value) { out[threadIdx.x] = value + ONE; }
