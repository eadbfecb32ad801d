/* The part of DLPack's interface that the library uses. DLPack's own header may stand in for it. */
#pragma once

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#if !defined(DLPACK_DLPACK_H_) && !defined(XPUC_HAS_DLPACK)
#define XPUC_HAS_DLPACK

#include <stdint.h>

typedef enum { kDLCPU = 1 } DLDeviceType;

typedef enum {
    kDLInt = 0,
    kDLUInt = 1,
    kDLFloat = 2,
    kDLBfloat = 4,
    kDLComplex = 5,
    kDLBool = 6
} DLDataTypeCode;

typedef struct {
    DLDeviceType device_type;
    int32_t device_id;
} DLDevice;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    /* In elements. NULL means dense and row-major. */
    int64_t *strides;
    uint64_t byte_offset;
} DLTensor;

#endif
