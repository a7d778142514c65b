// Counts itself in flags[0], and keeps its multiprocessor until flags[1] is set, or for some seconds.
__global__ void hold(int* flags) {
  atomicAdd(flags, 1);
  for (int naps = 0; naps < 200000 && !static_cast<volatile int*>(flags)[1]; ++naps) {
    __nanosleep(50000);
  }
}
