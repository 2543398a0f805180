// A stand-in for libcuda that prints what it is asked to do, so that calls can be checked with no
// GPU.
#include <cuda.h>
#include <stdio.h>
#include <string.h>

static int depth, fails;

static int succeed(void) {
  return 0;
}
static int version(int* out) {
  return *out = CUDA_VERSION, 0;
}
static int device_get(int* out, int ordinal) {
  return *out = ordinal, 0;
}
static int retain(long* out, int device) {
  return *out = 100 + device, 0;
}
static int push(long context) {
  return depth += context == 101, 0;
}
static int pop(long* out) {
  return *out = 0, --depth, 0;
}
static int load(long* out, const char* image) {
  return *out = 1, memcmp(image, "\177ELF", 4) ? 200 : 0;
}
static int get_function(long* out, long module, const char* name) {
  return printf("function %s\n", name), *out = 2, 0;
}
static int set_attribute(long function, int attribute, int value) {
  return printf("attribute %d = %d\n", attribute, value), 0;
}
static int occupancy(int* out, long function, int threads, size_t shared) {
  return *out = 1024 / threads, 0;
}
static int capturing(long stream, int* out) {
  return *out = 0, 0;
}
static int synchronize(long stream) {
  return fails ? CUDA_ERROR_ILLEGAL_ADDRESS : 0;
}
static int error_string(int error, const char** out) {
  return *out = "an illegal memory access", 0;
}

static int get_attribute(int* out, int attribute, long function) {
  const int values[] = {512, 1000, 0, 8,    64,
                        0,   0,    0, 48000};  // in the order of CUfunction_attribute
  return *out = values[attribute], 0;
}

static int launch(long function, int x, int y, int z, int tx, int ty, int tz, int shared,
                  long stream, void** arguments, void** extra) {
  fails = *(int*)arguments[2] < 0;
  printf("launch %d,%d,%d of %d,%d,%d with %d on %ld at depth %d: %g %g %d\n", x, y, z, tx, ty, tz,
         shared, stream, depth, **(float**)arguments[0], *(double*)arguments[1],
         *(int*)arguments[2]);
  return 0;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress_v2(const char* name, void** out, int wanted, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  const struct {
    const char* name;
    void* function;
  } table[] = {{"cuInit", succeed},
               {"cuDriverGetVersion", version},
               {"cuDeviceGet", device_get},
               {"cuDevicePrimaryCtxRetain", retain},
               {"cuCtxPushCurrent", push},
               {"cuCtxPopCurrent", pop},
               {"cuModuleLoadData", load},
               {"cuModuleGetFunction", get_function},
               {"cuFuncGetAttribute", get_attribute},
               {"cuFuncSetAttribute", set_attribute},
               {"cuLaunchKernel", launch},
               {"cuStreamIsCapturing", capturing},
               {"cuOccupancyMaxActiveBlocksPerMultiprocessor", occupancy},
               {"cuStreamSynchronize", synchronize},
               {"cuGetErrorString", error_string}};
  setbuf(stdout, NULL);
  *out = NULL;
  for (size_t i = 0; i < sizeof(table) / sizeof(table[0]); ++i) {
    if (strcmp(name, table[i].name) == 0) *out = table[i].function;
  }
  return CUDA_SUCCESS;
}
