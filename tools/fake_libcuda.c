/* A libcuda.so.1 that runs nothing: it lets Triton's real launcher be counted, watched and timed without a GPU. */
#include <stdint.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_HANDLE = 400, COOPERATIVE_LAUNCH_TOO_LARGE = 720 };
enum { SHARED_PER_MULTIPROCESSOR = 81, SHARED_PER_BLOCK = 97, MOST_THREADS = 0, LOCAL_BYTES = 3 };

long launches;
int spilled_bytes, refuses_cooperative;
unsigned last_cooperative_grid;
void (*observer)(unsigned programs, void *function, void **parameters);

/* A module and its function share a number. An unloaded one cannot be launched. */
enum { MOST_MODULES = 1 << 20 };
static uintptr_t modules;
static char loaded[MOST_MODULES];

#define ACCEPT(name) int name() { return SUCCESS; }
#define ANSWER(name, type, value) int name(type *out) { *out = value; return SUCCESS; }
ACCEPT(cuCtxGetLimit) ACCEPT(cuCtxSetCurrent) ACCEPT(cuCtxSetLimit) ACCEPT(cuFuncSetAttribute)
ACCEPT(cuFuncSetCacheConfig) ACCEPT(cuPointerGetAttributes)
ANSWER(cuCtxGetCurrent, uintptr_t, 1) ANSWER(cuCtxGetDevice, int, 0) ANSWER(cuDeviceGet, int, 0)
ANSWER(cuDevicePrimaryCtxRetain, uintptr_t, 1) ANSWER(cuDriverGetVersion, int, 13000)

int cuModuleLoadData(uintptr_t *module) {
    *module = __atomic_add_fetch(&modules, 1, __ATOMIC_RELAXED);
    loaded[*module % MOST_MODULES] = 1;
    return SUCCESS;
}

int cuModuleGetFunction(uintptr_t *function, uintptr_t module) {
    *function = module;
    return SUCCESS;
}

int cuModuleUnload(uintptr_t module) {
    loaded[module % MOST_MODULES] = 0;
    return SUCCESS;
}

int cuStreamIsCapturing(void *stream, int *status) {
    *status = 0;
    return SUCCESS;
}

int cuInit() { return NO_DEVICE; } /* Triton does not ask; PyTorch must go on seeing no GPU */

int cuDeviceGetAttribute(int *out, int attribute) {
    *out = attribute == SHARED_PER_BLOCK ? 227 << 10 : attribute == SHARED_PER_MULTIPROCESSOR ? 228 << 10 : 132;
    return SUCCESS;
}

int cuFuncGetAttribute(int *out, int attribute) {
    *out = attribute == MOST_THREADS ? 1024 : attribute == LOCAL_BYTES ? spilled_bytes : 0;
    return SUCCESS;
}

int cuGetErrorString(int error, const char **out) {
    *out = "refused by the fake driver";
    return SUCCESS;
}

int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t pointer) {
    *out = pointer;
    return SUCCESS;
}

enum { COOPERATIVE = 2 };
struct attribute { int id, padding, value, rest[15]; };
struct launch_config { unsigned grid[3], block[3], shared_bytes; void *stream; struct attribute *attributes; unsigned count; };

int cuLaunchKernelEx(struct launch_config *config, void *function, void **parameters) {
    unsigned *grid = config->grid;
    for (unsigned index = 0; index < config->count; index++)
        if (config->attributes[index].id == COOPERATIVE && config->attributes[index].value) {
            if (refuses_cooperative) return COOPERATIVE_LAUNCH_TOO_LARGE;
            last_cooperative_grid = grid[0];
        }
    if (!grid[0] || grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535) return INVALID_VALUE;
    if (!loaded[(uintptr_t)function % MOST_MODULES]) return INVALID_HANDLE;
    __atomic_add_fetch(&launches, 1, __ATOMIC_RELAXED);
    if (observer) observer(grid[0], function, parameters);
    return SUCCESS;
}
