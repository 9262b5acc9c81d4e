/* A libcuda.so.1 with one GPU of compute capability CAPABILITY, times ten, that runs nothing. It offers only what a
   driver for CUDA version VERSION has. cuInit returns INIT_STATUS. As by a real driver, a module is refused if a later
   major version of NVRTC built it, or if it is for another architecture. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *current[8];
static int depth;

int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return INIT_STATUS; }
static int nothing(void) { return 0; }
static int one(int *x) { *x = 1; return 0; }
static int zero(int *x) { *x = 0; return 0; }
static int handle(void **x) { *x = (void *)16; return 0; }
static int get_device(int *device, int index) { *device = index; return index ? 101 : 0; }
static int get_name(char *name) { strcpy(name, "Stub GPU"); return 0; }
static int push(void *context) { current[++depth] = context; return 0; }
static int pop(void) { depth--; return 0; }
static int get_current(void **context) { *context = current[depth]; return 0; }
static int allocate(void **address, size_t size) { return posix_memalign(address, 256, size); }
int cuTensorMapEncodeTiled(void **map, int type, unsigned rank, void *address) { *map = address; return 0; }
int cuLaunchKernelEx(void) { puts("launched"); return fflush(stdout); }
int cuEventElapsedTime(float *milliseconds) { *milliseconds = 10; return 0; }

static int get_attribute(int *x, int which) {
    enum { MULTIPROCESSORS = 16, L2_BYTES = 38, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
    switch (which) {
    case MULTIPROCESSORS: *x = 132; break;
    case L2_BYTES: *x = 50 << 20; break;
    case MAJOR: *x = CAPABILITY / 10; break;
    case MINOR: *x = CAPABILITY % 10; break;
    case SHARED_BYTES: *x = 227 << 10; break;
    default: *x = 0;
    }
    return 0;
}

static int load(void **module, const char *cubin) {
    uint64_t section_headers;
    memcpy(&section_headers, cubin + 40, 8);
    int by_13 = memmem(cubin, section_headers, "release 13.", 11) != 0;
    unsigned char architecture = cubin[8] < 8 ? cubin[48] : cubin[49];  /* in the ELF's flags, by its ABI's version */
    if (architecture != CAPABILITY) return 209;
    return by_13 && VERSION < 13000 ? 200 : handle(module);
}

/* Each function, with the version that brought it. */
static const struct { const char *name; int since; void *function; } FUNCTIONS[] = {
    {"cuInit", 2000, cuInit},
    {"cuDriverGetVersion", 2020, cuDriverGetVersion},
    {"cuDeviceGetCount", 2000, one},
    {"cuDeviceGet", 2000, get_device},
    {"cuDeviceGetName", 2000, get_name},
    {"cuDeviceGetAttribute", 2000, get_attribute},
    {"cuDevicePrimaryCtxRetain", 7000, handle},
    {"cuCtxPushCurrent", 4000, push},
    {"cuCtxPopCurrent", 4000, pop},
    {"cuCtxGetCurrent", 4000, get_current},
    {"cuCtxGetDevice", 2000, zero},
    {"cuCtxSynchronize", 2000, nothing},
    {"cuThreadExchangeStreamCaptureMode", 10010, nothing},
    {"cuModuleLoadData", 2000, load},
    {"cuModuleGetFunction", 2000, handle},
    {"cuFuncSetAttribute", 9000, nothing},
    {"cuMemAlloc", 3020, allocate},
    {"cuMemFree", 3020, nothing},
    {"cuMemcpyHtoD", 3020, nothing},
    {"cuMemcpyDtoH", 3020, nothing},
    {"cuMemsetD8Async", 3020, nothing},
    {"cuStreamCreate", 2000, handle},
    {"cuStreamSynchronize", 2000, nothing},
    {"cuStreamDestroy", 4000, nothing},
    {"cuEventCreate", 2000, handle},
    {"cuEventRecord", 2000, nothing},
    {"cuEventSynchronize", 2000, nothing},
    {"cuEventElapsedTime", 2000, cuEventElapsedTime},
    {"cuEventDestroy", 4000, nothing},
};

/* A driver knows nothing of the interfaces of later versions. */
int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    *function = 0;
    for (size_t i = 0; i < sizeof FUNCTIONS / sizeof *FUNCTIONS; i++)
        if (!strcmp(name, FUNCTIONS[i].name) && FUNCTIONS[i].since <= version && version <= VERSION)
            *function = FUNCTIONS[i].function;
    return version <= VERSION ? 0 : 1;
}

#if VERSION >= 12000
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    return cuGetProcAddress(name, function, version, flags);
}
#endif
