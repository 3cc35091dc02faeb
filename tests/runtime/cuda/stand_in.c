/* The few CUDA functions whose answers onnxruntime acts on. All others only report success.
 * Device memory is host memory, and no kernel runs. */

#include <stdlib.h>
#include <string.h>

#define ANSWER(function, type, answer) \
    int function(type *result) { *result = answer; return 0; }

ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cudaGetDevice, int, 0)
ANSWER(cudaDriverGetVersion, int, 13000)
ANSWER(cudaRuntimeGetVersion, int, 13000)

/* A handle only has to differ from null and from the others. */
ANSWER(cudaStreamCreate, void *, malloc(1))
ANSWER(cudaStreamCreateWithFlags, void *, malloc(1))
ANSWER(cudaEventCreateWithFlags, void *, malloc(1))
ANSWER(cublasCreate_v2, void *, malloc(1))
ANSWER(cublasLtCreate, void *, malloc(1))
ANSWER(cudnnCreate, void *, malloc(1))

/* Every limit and count is 1024, so the layout of cudaDeviceProp, which changes from release to
 * release, hardly matters. Its first 800 bytes hold all that is read. */
ANSWER(cudaDeviceGetAttribute, int, 1024)
int cudaGetDeviceProperties(int *properties) {
    for (int i = 0; i < 200; i++) properties[i] = 1024;
    properties[77] = 32; /* warpSize */
    return 0;
}
int cudaGetDeviceProperties_v2(int *properties) { return cudaGetDeviceProperties(properties); }

int cudaSetDevice(int index) { return index == 0 ? 0 : 101; /* cudaErrorInvalidDevice */ }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = 1ul << 34; return 0; }
const char *cudaGetErrorName(void) { return "error"; }
const char *cudaGetErrorString(void) { return "from the stand-in for CUDA"; }
size_t cudnnGetVersion(void) { return 90000; }

int cudaMalloc(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaMallocHost(void **memory, size_t size) { return cudaMalloc(memory, size); }
int cudaFree(void *memory) { free(memory); return 0; }
int cudaFreeHost(void *memory) { return cudaFree(memory); }
int cudaMemcpy(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size); }

/* Generated code skips the launch of a kernel if this fails. */
int __cudaPushCallConfiguration(void) { return 1; }
