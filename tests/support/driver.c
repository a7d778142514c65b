// A stand-in CUDA driver with two devices, which records calls and runs nothing. It is built
// against NVIDIA's cuda.h, so a wrong number or struct layout on the Python side shows in tests.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if CUDA_VERSION < 13050  // which has no oversized shared memory
#define CU_DEVICE_ATTRIBUTE_MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK 150
#define CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE 17
#define CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE 18
#define CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY 3
#endif

// What a test may set.
int capability[2] = {90, 90}, version = 13000, load_error, launch_error, parameter_sizes[64], model;
int devices = 2, most_threads = 1024, fingerprint_maps, busy_stream = -1;
// What a test may read.
int maps, large_clusters, pdl, cooperative, spread, shared_mode, launch_shared_mode;
int loads, unloads, launches, load_device, load_was_relaxed, dynamic_shared_limit, launch_context;

static __thread CUcontext stack[8];
static __thread int depth;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static __thread char last_launch[16384], last_map[512];

static int current(void) { return (int)(long)stack[depth] % 100; }
const char *describe_launch(void) { return last_launch; }
const char *describe_map(void) { return last_map; }
int current_device(void) { return stack[depth] ? current() : -1; }
void set_device(int device) { stack[depth] = (CUcontext)(100L + device); }

// A green context is the device's primary one plus GREEN, and shares its modules. OTHER does not.
enum { GREEN = 100, OTHER = 200 };
void set_context(int device, int kind) { stack[depth] = (CUcontext)(100L + device + kind); }

CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *out) { *out = version; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *out) { *out = devices; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *out, int ordinal) { *out = ordinal; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **out) { *out = "as asked"; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *out) { *out = stack[depth]; return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { stack[++depth] = context; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *out) { *out = stack[depth--]; return CUDA_SUCCESS; }

// Those that Triton's own launcher links against.
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *out, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { ++unloads; return CUDA_SUCCESS; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *out) {
  *out = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *out) {
  if (!stream && !stack[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  *out = stream ? (long)stream : (long)stack[depth];
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  return (long)stream == busy_stream ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || address == 0xBAD0)
    return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr *)out = address;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **out) {
  *out = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *out) {
  if (!stack[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  *out = current();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  snprintf(name, size, "Stand-in %d", model + device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *out = capability[device] / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *out = capability[device] % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *out = 132; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *out = 232448; break;
    case CU_DEVICE_ATTRIBUTE_MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK: *out = 320000; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *out = 233472; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *out = 65536; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *out = 32; break;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *out = 1980000; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *out = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *out = 5120; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
  *out = (CUcontext)(100L + device);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
  if (load_error) return load_error;
  if (!stack[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  ++loads;
  load_device = current();
  load_was_relaxed = capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  *out = (CUmodule)stack[depth];
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
  *out = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute attribute, CUfunction function) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *out = most_threads;
  else if (attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) *out = 16;
  else if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *out = 40;
  else if (attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) *out = 8;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 232448)
    dynamic_shared_limit = value;
  else if (attribute == CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE && capability[current()] == 107)
    shared_mode = value == CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY;
  else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) large_clusters = value;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

// With `fingerprint_maps`, a map holds a hash of all that it was made from, and no pattern.
static unsigned long mixed(unsigned long hash, const void *data, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) hash = hash * 1099511628211UL + ((const char *)data)[i] + 1;
  return hash;
}

static CUresult fingerprint(CUtensorMap *map, unsigned long hash, const long settings[7],
                            const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *steps) {
  long rank = settings[0];
  hash = mixed(mixed(hash, settings, 7 * 8), shape, 8 * rank);
  memset(map, 0, sizeof *map);
  *(unsigned long *)map = mixed(mixed(hash, strides, 8 * (rank - 1)), steps, 4 * rank);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
    const cuuint64_t *shape, const cuuint64_t *strides, const int *lower, const int *upper,
    cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  long settings[] = {rank, type, (long)address, interleave, swizzle, promotion, fill};
  unsigned long hash = mixed(mixed(1000 * channels + pixels, lower, 4 * (rank - 2)), upper, 4 * (rank - 2));
  return fingerprint(map, hash, settings, shape, strides, steps);
}

CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
    const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
    const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!stack[depth]) return CUDA_ERROR_INVALID_CONTEXT;
  long settings[] = {rank, type, (long)address, interleave, swizzle, promotion, fill};
  if (fingerprint_maps) return fingerprint(map, mixed(0, box, 4 * rank), settings, shape, strides, steps);
  if ((long)map % 64 || (long)address % 16 || rank < 1 || rank > 5 ||
      interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
    return CUDA_ERROR_INVALID_VALUE;
  for (unsigned i = 0; i < rank; ++i)
    if (steps[i] != 1 || !shape[i] || shape[i] > 1UL << 32 || !box[i] || box[i] > 256 ||
        (i && (strides[i - 1] % 16 || strides[i - 1] >= 1UL << 40)))
      return CUDA_ERROR_INVALID_VALUE;
  ++maps;
  memset(map, 0xAB, sizeof *map);
  snprintf(last_map, sizeof last_map,
           "{\"bf16\": %d, \"swizzle_128\": %d, \"address\": %ld, \"shape\": [%ld, %ld], "
           "\"stride\": %ld, \"box\": [%u, %u]}",
           type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
           (long)address, (long)shape[0], (long)shape[1], (long)strides[0], box[0], box[1]);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **values, void **extra) {
  if (launch_error) return launch_error;
  if ((long)function != (long)stack[depth] && (long)function + GREEN != (long)stack[depth])
    return CUDA_ERROR_INVALID_HANDLE;
  launch_context = (int)((long)stack[depth] - (long)function);
  unsigned cluster[3] = {1, 1, 1};
  pdl = cooperative = spread = launch_shared_mode = 0;
  for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; ++a) {
    switch (a->id) {
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
        spread = a->value.clusterSchedulingPolicyPreference == CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
        break;
      case CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE:
        launch_shared_mode = *(int *)&a->value == CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY;
        break;
      case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: memcpy(cluster, &a->value.clusterDim, sizeof cluster); break;
      case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: cooperative = a->value.cooperative; break;
      case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        pdl = a->value.programmaticStreamSerializationAllowed;
        break;
      default: return CUDA_ERROR_INVALID_VALUE;
    }
  }
  char *at = last_launch;
  at += sprintf(at,
                "{\"device\": %d, \"stream\": %ld, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
                "\"cluster\": [%u, %u, %u], \"shared\": %u, \"values\": \"",
                current(), (long)c->hStream, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
                c->blockDimY, c->blockDimZ, cluster[0], cluster[1], cluster[2], c->sharedMemBytes);
  for (int i = 0; parameter_sizes[i]; ++i)
    for (int byte = 0; byte < parameter_sizes[i]; ++byte)
      at += sprintf(at, "%02x", ((unsigned char *)values[i])[byte]);
  sprintf(at, "\"}");
  __sync_fetch_and_add(&launches, 1);
  return CUDA_SUCCESS;
}
