/* The part of OpenCL's interface that the driver uses, under the names of its headers. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_RESOURCES = -5,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_DEVICE_NOT_AVAILABLE = -2,
    CL_DEVICE_TYPE_CPU = 2,
    CL_DEVICE_TYPE_GPU = 4,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_VENDOR_ID = 0x1001,
    CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010,
    CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
    CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035,
    CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT = 0x103A,
    CL_DEVICE_IL_VERSION = 0x105B,
    CL_DEVICE_SUB_GROUP_SIZES_INTEL = 0x4108,
    CL_DEVICE_ID_INTEL = 0x4251,
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 0x80,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_MEM_READ_WRITE = 1,
    CL_MAP_READ = 1,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_BUILD_LOG = 0x1183,
};
#define CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL 0x80000000u

#define ANSWER uint32_t, size_t, void *, size_t *
#define EVENTS uint32_t, const void *, void *

/* clang-format off */
#define OPENCL_FUNCTIONS(F) \
    F(int32_t, clGetPlatformIDs, uint32_t, void **, uint32_t *) \
    F(int32_t, clGetDeviceIDs, void *, uint64_t, uint32_t, void **, uint32_t *) \
    F(int32_t, clGetDeviceInfo, void *, ANSWER) \
    F(void *, clCreateContext, const void *, uint32_t, void *const *, void *, void *, int32_t *) \
    F(int32_t, clReleaseContext, void *) \
    F(void *, clCreateCommandQueueWithProperties, void *, void *, const uint64_t *, int32_t *) \
    F(int32_t, clReleaseCommandQueue, void *) \
    F(void *, clCreateBuffer, void *, uint64_t, size_t, void *, int32_t *) \
    F(int32_t, clReleaseMemObject, void *) \
    F(void *, clCreateProgramWithIL, void *, const void *, size_t, int32_t *) \
    F(void *, clCreateProgramWithBinary, void *, uint32_t, void *const *, const size_t *, const void **, \
      int32_t *, int32_t *) \
    F(int32_t, clBuildProgram, void *, uint32_t, const void *, const char *, void *, void *) \
    F(int32_t, clGetProgramInfo, void *, ANSWER) \
    F(int32_t, clGetProgramBuildInfo, void *, void *, ANSWER) \
    F(int32_t, clReleaseProgram, void *) \
    F(void *, clCreateKernel, void *, const char *, int32_t *) \
    F(int32_t, clSetKernelArg, void *, uint32_t, size_t, const void *) \
    F(int32_t, clReleaseKernel, void *) \
    F(int32_t, clEnqueueWriteBuffer, void *, void *, uint32_t, size_t, size_t, const void *, EVENTS) \
    F(int32_t, clEnqueueReadBuffer, void *, void *, uint32_t, size_t, size_t, void *, EVENTS) \
    F(int32_t, clEnqueueCopyBuffer, void *, void *, void *, size_t, size_t, size_t, EVENTS) \
    F(void *, clEnqueueMapBuffer, void *, void *, uint32_t, uint64_t, size_t, size_t, EVENTS, int32_t *) \
    F(int32_t, clEnqueueUnmapMemObject, void *, void *, void *, EVENTS) \
    F(int32_t, clEnqueueNDRangeKernel, void *, void *, uint32_t, const size_t *, const size_t *, \
      const size_t *, EVENTS) \
    F(int32_t, clFinish, void *)
/* clang-format on */

/* The functions of one library: Intel's CPU runtime or the system's loader. */
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    OPENCL_FUNCTIONS(DECLARE)
} OpenCL;
#undef DECLARE
