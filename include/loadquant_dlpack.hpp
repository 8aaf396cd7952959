// DLPack tensors to and from loadquant's entries. No data is copied, and no ownership moves.
// SPDX-License-Identifier: MIT OR Apache-2.0
//
// This uses your own DLPack, 0.6 or later. If yours is not <dlpack/dlpack.h>, include it first.

#ifndef LOADQUANT_DLPACK_HPP
#define LOADQUANT_DLPACK_HPP

#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <cstdint>

#include "loadquant.hpp"

namespace loadquant {
namespace detail {

struct DlpackType {
    lq_dtype dtype;
    uint8_t code, bits;
};

// The codes from 6 up are numbers, because older headers lack their names.
inline constexpr DlpackType DLPACK_TYPES[] = {
    {LQ_DTYPE_BF16, kDLBfloat, 16}, {LQ_DTYPE_F16, kDLFloat, 16},   {LQ_DTYPE_F32, kDLFloat, 32},
    {LQ_DTYPE_F64, kDLFloat, 64},   {LQ_DTYPE_C64, kDLComplex, 64}, {LQ_DTYPE_BOOL, 6, 8},
    {LQ_DTYPE_U8, kDLUInt, 8},      {LQ_DTYPE_U16, kDLUInt, 16},    {LQ_DTYPE_U32, kDLUInt, 32},
    {LQ_DTYPE_U64, kDLUInt, 64},    {LQ_DTYPE_I8, kDLInt, 8},       {LQ_DTYPE_I16, kDLInt, 16},
    {LQ_DTYPE_I32, kDLInt, 32},     {LQ_DTYPE_I64, kDLInt, 64},     {LQ_DTYPE_F8_E4M3, 10, 8},
    {LQ_DTYPE_F8_E4M3FNUZ, 11, 8},  {LQ_DTYPE_F8_E5M2, 12, 8},      {LQ_DTYPE_F8_E5M2FNUZ, 13, 8},
    {LQ_DTYPE_F8_E8M0, 14, 8},      {LQ_DTYPE_F6_E2M3, 15, 6},      {LQ_DTYPE_F6_E3M2, 16, 6},
    {LQ_DTYPE_F4, 17, 4},
};

[[noreturn]] inline void refuse(lq_status code, const std::string &name, const std::string &cause) {
    throw Error(code, "tensor '" + name + "': " + cause, name);
}

/// `a * b + c`, unless that overflows.
inline uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c, const std::string &name) {
    if (b != 0 && a > (UINT64_MAX - c) / b) refuse(LQ_ERROR_INVALID_TENSOR, name, "its size overflows");
    return a * b + c;
}

}  // namespace detail

/// Describes `tensor` as an entry. Keep the tensor's memory alive for as long as a table holds it.
inline Entry from_dlpack(const std::string &name, const DLTensor &tensor) {
    Entry entry;
    entry.name = name;
    const DLDataType type = tensor.dtype;
    for (const detail::DlpackType &known : detail::DLPACK_TYPES)
        if (known.code == type.code && known.bits == type.bits) entry.dtype = known.dtype;
    // PyTorch counts F4 in pairs, where an entry counts values.
    const bool is_pairs = entry.dtype == LQ_DTYPE_F4 && type.lanes == 2 && tensor.ndim > 0;
    if (entry.dtype == 0 || (type.lanes != 1 && !is_pairs))
        detail::refuse(LQ_ERROR_UNSUPPORTED, name,
                       "no dtype has DLPack code " + std::to_string(type.code) + ", bits " +
                           std::to_string(type.bits) + " and lanes " + std::to_string(type.lanes));

    const auto device = tensor.device.device_type;
    if (device == kDLCUDA) {
        entry.device = LQ_DEVICE_CUDA;
        entry.ordinal = static_cast<uint32_t>(tensor.device.device_id);
    } else if (device != kDLCPU && device != kDLCUDAHost) {
        detail::refuse(LQ_ERROR_UNSUPPORTED, name,
                       "DLPack device type " + std::to_string(device) + " is neither host nor CUDA memory");
    }

    if (tensor.ndim < 0 || (tensor.ndim > 0 && !tensor.shape))
        detail::refuse(LQ_ERROR_INVALID_TENSOR, name, "it has no shape");
    entry.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
    uint64_t count = 1, span = 1;
    bool is_contiguous = true;
    for (size_t axis = entry.shape.size(); axis-- > 0;) {
        if (entry.shape[axis] < 0) detail::refuse(LQ_ERROR_INVALID_TENSOR, name, "its shape has a negative size");
        const auto size = static_cast<uint64_t>(entry.shape[axis]);
        if (tensor.strides && size > 1) {
            const auto stride = static_cast<uint64_t>(tensor.strides[axis]);
            is_contiguous = is_contiguous && stride == count;
            span = detail::multiply_add(size - 1, tensor.strides[axis] < 0 ? 0 - stride : stride, span, name);
        }
        count = detail::multiply_add(count, size, 0, name);
    }
    if (is_contiguous || count == 0) {
        span = count;
    } else if (type.bits < 8) {
        detail::refuse(LQ_ERROR_UNSUPPORTED, name, "a packed tensor must be contiguous");
    } else {
        entry.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
    }
    entry.byte_len = detail::multiply_add(span, uint64_t{type.bits} * type.lanes, 7, name) / 8;
    if (is_pairs) entry.shape.back() = static_cast<int64_t>(static_cast<uint64_t>(entry.shape.back()) * 2);
    if (tensor.data) entry.data = static_cast<const char *>(tensor.data) + tensor.byte_offset;
    return entry;
}

/// A view of `entry`, valid for as long as the entry's data, shape and strides are. Its strides are null if the
/// entry's are, which means row-major order.
inline DLTensor to_dlpack(const lq_entry &entry) {
    DLTensor tensor{};
    for (const detail::DlpackType &known : detail::DLPACK_TYPES)
        if (known.dtype == entry.dtype) tensor.dtype = {known.code, known.bits, 1};
    if (tensor.dtype.bits == 0)
        detail::refuse(LQ_ERROR_UNSUPPORTED, entry.name ? entry.name : "",
                       "DLPack has no type for dtype " + std::to_string(entry.dtype));
    tensor.data = entry.data;
    tensor.device = {entry.device == LQ_DEVICE_CUDA ? kDLCUDA : kDLCPU, static_cast<int>(entry.ordinal)};
    tensor.ndim = static_cast<int>(entry.ndim);
    tensor.shape = const_cast<int64_t *>(entry.shape);
    tensor.strides = const_cast<int64_t *>(entry.strides);
    return tensor;
}

}  // namespace loadquant

#endif  // LOADQUANT_DLPACK_HPP
