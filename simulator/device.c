/* CUDA's runtime, driver, cuBLAS and NCCL, with no device behind them.
 *
 * Preloaded, this library lets a CUDA build of torch run all of its own host code. Device memory is host memory,
 * and copies are real. A kernel is checked against an H100's limits, counted, and not run. library.py generates
 * every function that is not written here, and those only report success.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* An H100 SXM. */
#define MEMORY_BYTES ((size_t)81079 << 20)
#define MAJOR 9
#define MINOR 0
#define MULTIPROCESSORS 132
#define THREADS_PER_BLOCK 1024
#define THREADS_PER_MULTIPROCESSOR 2048
#define BLOCKS_PER_MULTIPROCESSOR 32
#define REGISTERS 65536
#define SHARED_BYTES_BY_DEFAULT 49152
#define SHARED_BYTES 232448
#define L2_BYTES (50 << 20)
#define BUS_BITS 5120
#define GRID_X 0x7fffffff
#define GRID_YZ 65535
#define CUDA_VERSION_REPORTED 13000

/* counters.py reads these. */
long simulator_launches, simulator_waits;
unsigned simulator_grid[3];

static __thread int current_device, last_error;

static void *new_handle(void) { return calloc(1, 64); }

static int with_values(void) {
  const char *setting = getenv("SIMULATOR_VALUES");
  return setting && setting[0] == '1';
}

/* ---- Devices ---- */

/* The runtime and the driver number their attributes alike. */
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return THREADS_PER_BLOCK;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return GRID_X;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return GRID_YZ;
    case cudaDevAttrMaxSharedMemoryPerBlock: return SHARED_BYTES_BY_DEFAULT;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_BYTES + 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return REGISTERS;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrMultiProcessorCount: return MULTIPROCESSORS;
    case cudaDevAttrGlobalMemoryBusWidth: return BUS_BITS;
    case cudaDevAttrL2CacheSize: return L2_BYTES;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return THREADS_PER_MULTIPROCESSOR;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return BLOCKS_PER_MULTIPROCESSOR;
    case cudaDevAttrComputeCapabilityMajor: return MAJOR;
    case cudaDevAttrComputeCapabilityMinor: return MINOR;
    default: return 0;
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  *value = attribute(which);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Simulated H100",
      .totalGlobalMem = MEMORY_BYTES,
      .major = MAJOR,
      .minor = MINOR,
      .multiProcessorCount = MULTIPROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = THREADS_PER_BLOCK,
      .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, 64},
      .maxGridSize = {GRID_X, GRID_YZ, GRID_YZ},
      .maxThreadsPerMultiProcessor = THREADS_PER_MULTIPROCESSOR,
      .maxBlocksPerMultiProcessor = BLOCKS_PER_MULTIPROCESSOR,
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = SHARED_BYTES_BY_DEFAULT,
      .sharedMemPerBlockOptin = SHARED_BYTES,
      .sharedMemPerMultiprocessor = SHARED_BYTES + 1024,
      .l2CacheSize = L2_BYTES,
      .memoryBusWidth = BUS_BITS,
      .pciBusID = device,
  };
  properties->uuid.bytes[0] = device + 1;
  return cudaSuccess;
}

/* There is one device for each entry of CUDA_VISIBLE_DEVICES, so an empty list hides them all as usual. */
cudaError_t cudaGetDeviceCount(int *count) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  *count = list && *list;
  for (; list && *list; list++) *count += *list == ',';
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *device) { *device = current_device; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { current_device = device; return cudaSuccess; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = current_device; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)&attribute; return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = device == current_device;
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION_REPORTED; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION_REPORTED; return cudaSuccess; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION_REPORTED; return CUDA_SUCCESS; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  char renamed[200];
  snprintf(renamed, sizeof renamed, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = dlsym(RTLD_DEFAULT, renamed);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

/* ---- Errors ---- */

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorNoDevice) return "no CUDA-capable device is detected";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid configuration argument";
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

/* ---- Memory. Pages cost nothing until they are touched, so without values a model of any size fits. ---- */

#define MOST_BLOCKS 65536
static struct block { char *start; size_t size; int pinned; } blocks[MOST_BLOCKS];
static size_t block_count, bytes_used;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t allocate(void **pointer, size_t size, int pinned) {
  cudaError_t result = cudaErrorMemoryAllocation;
  pthread_mutex_lock(&blocks_lock);
  if (block_count < MOST_BLOCKS && (pinned || bytes_used + size <= MEMORY_BYTES)) {
    *pointer = mmap(NULL, size ? size : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*pointer != MAP_FAILED) {
      blocks[block_count++] = (struct block){*pointer, size, pinned};
      if (!pinned) bytes_used += size;
      result = cudaSuccess;
    }
  }
  pthread_mutex_unlock(&blocks_lock);
  if (result) last_error = result;
  return result;
}

cudaError_t cudaFree(void *pointer) {
  pthread_mutex_lock(&blocks_lock);
  for (size_t i = 0; i < block_count; i++) {
    if (blocks[i].start != pointer) continue;
    munmap(pointer, blocks[i].size);
    if (!blocks[i].pinned) bytes_used -= blocks[i].size;
    blocks[i] = blocks[--block_count];
    break;
  }
  pthread_mutex_unlock(&blocks_lock);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, 0); }
cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return allocate(pointer, size, 1); }
cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *total = MEMORY_BYTES;
  *available = MEMORY_BYTES - bytes_used;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = current_device};
  pthread_mutex_lock(&blocks_lock);
  for (size_t i = 0; i < block_count; i++) {
    if ((size_t)((char *)pointer - blocks[i].start) < blocks[i].size)
      attributes->type = blocks[i].pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  }
  pthread_mutex_unlock(&blocks_lock);
  return cudaSuccess;
}

/* Triton asks only for a pointer's address on the device. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

/* Without values nothing is written on the device, and the host reads zeros from it. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (with_values()) memmove(to, from, size);
  else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  simulator_waits++;
  return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  if (with_values()) memset(to, value, size);
  return cudaSuccess;
}

/* ---- Streams and events. Everything has always finished. ---- */

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { simulator_waits++; return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { simulator_waits++; return cudaSuccess; }
cudaError_t cudaDeviceSynchronize(void) { simulator_waits++; return cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = new_handle();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = new_handle(); return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return cudaSuccess; }

/* Any time but zero will do. Inductor divides by it. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 50;
  return cudaSuccess;
}

/* ---- Kernels ---- */

static int launch(dim3 grid, dim3 block, size_t shared_bytes) {
  simulator_launches++;
  memcpy(simulator_grid, &grid, sizeof simulator_grid);
  unsigned threads = block.x * block.y * block.z;
  int has_work = grid.x && grid.y && grid.z && threads;
  int grid_fits = grid.x <= GRID_X && grid.y <= GRID_YZ && grid.z <= GRID_YZ;
  if (has_work && grid_fits && threads <= THREADS_PER_BLOCK && shared_bytes <= SHARED_BYTES) return cudaSuccess;
  return last_error = cudaErrorInvalidConfiguration;
}

/* nvcc turns `kernel<<<...>>>()` into a push, a pop and a launch. */
static __thread struct call { dim3 grid, block; size_t shared_bytes; void *stream; } pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pushed = (struct call){grid, block, shared_bytes, stream};
  return cudaSuccess;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes, void *stream) {
  return launch(grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return launch(grid, block, shared_bytes);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
  return launch((dim3){grid_x, grid_y, grid_z}, (dim3){block_x, block_y, block_z}, shared_bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
  dim3 grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
  dim3 block = {config->blockDimX, config->blockDimY, config->blockDimZ};
  return launch(grid, block, config->sharedMemBytes);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  int version = 10 * MAJOR + MINOR;
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = THREADS_PER_BLOCK, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return cudaSuccess;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = THREADS_PER_BLOCK;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const void *kernel, int threads, size_t shared) {
  *count = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(count, kernel, threads, shared);
}

CUresult cuModuleLoad(CUmodule *module, const char *file) { *module = new_handle(); return CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = new_handle(); return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
  *kernel = new_handle();
  return CUDA_SUCCESS;
}

/* ---- cuBLAS and NCCL. Only the calls whose results torch reads are here, with the arguments that matter. ---- */

int cublasCreate_v2(void **handle) { *handle = new_handle(); return 0; }
int cublasLtCreate(void **handle) { *handle = new_handle(); return 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

/* NCCL's ranks would agree on a new communicator's size among themselves. Here groups.py says what it is. */
struct communicator { int ranks, rank; } simulator_next_communicator;

static int new_communicator(struct communicator **result) {
  *result = malloc(sizeof **result);
  **result = simulator_next_communicator;
  return 0;
}

int ncclCommInitRank(struct communicator **result) { return new_communicator(result); }
int ncclCommInitRankConfig(struct communicator **result) { return new_communicator(result); }
int ncclCommInitRankScalable(struct communicator **result) { return new_communicator(result); }

int ncclCommSplit(void *parent, int colour, int key, struct communicator **result) {
  *result = NULL;
  return colour < 0 ? 0 : new_communicator(result); /* a rank that joins no part gives a negative colour */
}

int ncclCommCount(struct communicator *communicator, int *ranks) { *ranks = communicator->ranks; return 0; }
int ncclCommUserRank(struct communicator *communicator, int *rank) { *rank = communicator->rank; return 0; }
int ncclCommGetAsyncError(void *communicator, int *error) { *error = 0; return 0; }
