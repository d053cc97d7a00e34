// Implements core/dlpack.h: conversion of tensors to and from DLPack.

#include "tandem/core/dlpack.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include "tandem/core/status.h"

namespace tandem {
namespace {

// The type code of bool, which DLPack names kDLBool only from version 0.8 on.
constexpr uint8_t kBoolCode = 6;

// The most dimensions that an imported tensor may have.
constexpr int kMaxDims = 64;

// The DLPack type code of each DType. DLPack states the width separately.
constexpr auto kTypeCodes = std::to_array<std::pair<DType, uint8_t>>({
    {DType::kFloat32, kDLFloat},
    {DType::kFloat64, kDLFloat},
    {DType::kFloat16, kDLFloat},
    {DType::kBFloat16, kDLBfloat},
    {DType::kInt8, kDLInt},
    {DType::kInt16, kDLInt},
    {DType::kInt32, kDLInt},
    {DType::kInt64, kDLInt},
    {DType::kUInt8, kDLUInt},
    {DType::kUInt16, kDLUInt},
    {DType::kUInt32, kDLUInt},
    {DType::kUInt64, kDLUInt},
    {DType::kBool, kBoolCode},
});

DLDataType ToDlpackType(DType dtype) {
  const auto* entry =
      std::ranges::find(kTypeCodes, dtype, &std::pair<DType, uint8_t>::first);
  return {entry->second, static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

absl::StatusOr<DType> FromDlpackType(DLDataType type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * SizeOf(dtype) &&
        type.lanes == 1) {
      return dtype;
    }
  }
  return Unimplemented("no DType has the code %d, %d bits and %d lanes",
                       type.code, type.bits, type.lanes);
}

// Fails unless memory at the DLPack location `where` belongs to `device`.
absl::Status CheckDevice(DLDevice where, const Device& device) {
  const bool on_host =
      where.device_type == kDLCPU || where.device_type == kDLCUDAHost;
  if (!on_host && where.device_type != kDLCUDA) {
    return Unimplemented("the device type %d is neither the CPU nor CUDA",
                         static_cast<int>(where.device_type));
  }
  if (on_host == device.has_host_memory() &&
      (on_host || where.device_id == device.index())) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "the tensor is on %s, and the stream on %s",
      on_host ? "the host" : absl::StrFormat("cuda:%d", where.device_id),
      device.name());
}

// Owns everything that an exported DLManagedTensor points to, and the
// DLManagedTensor itself, until the receiver calls its deleter.
struct ExportedTensor {
  Tensor tensor;
  Dims shape;
  Dims strides;
  DLManagedTensor managed = {.dl_tensor = {.device = {kDLCPU}}};
};

// Does the work of FromDlpack, which adds its name to any error.
absl::StatusOr<Tensor> ImportTensor(DLManagedTensor* managed,
                                    const Stream& stream) {
  if (managed == nullptr) return InvalidArgument("the tensor is null");
  const DLTensor& source = managed->dl_tensor;
  TANDEM_RETURN_IF_ERROR(CheckDevice(source.device, stream.device()));
  TANDEM_ASSIGN_OR_RETURN(const DType dtype, FromDlpackType(source.dtype));
  if (source.ndim < 0 || source.ndim > kMaxDims) {
    return InvalidArgument("ndim must be from 0 to %d, not %d", kMaxDims,
                           source.ndim);
  }
  if (source.ndim > 0 && source.shape == nullptr) {
    return InvalidArgument("the shape is null");
  }
  const absl::Span<const int64_t> shape(source.shape, source.ndim);
  const absl::Span<const int64_t> strides(
      source.strides, source.strides == nullptr ? 0 : source.ndim);
  TANDEM_ASSIGN_OR_RETURN(const Footprint footprint,
                          FootprintOf(shape, strides, dtype));
  if (source.data == nullptr && footprint.bytes > 0) {
    return InvalidArgument("the data is null");
  }
  char* const lowest = footprint.bytes == 0
                           ? nullptr
                           : static_cast<char*>(source.data) +
                                 source.byte_offset - footprint.bytes_before;
  // Validate the view on borrowed memory first, so that an error does not call
  // the deleter.
  TANDEM_RETURN_IF_ERROR(Tensor::View(Storage::Borrow(lowest, footprint.bytes),
                                      shape, strides, footprint.bytes_before,
                                      dtype)
                             .status());
  const auto deleter = [managed] {
    if (managed->deleter != nullptr) managed->deleter(managed);
  };
  return Tensor::View(Storage::Wrap(lowest, footprint.bytes, deleter, stream),
                      shape, strides, footprint.bytes_before, dtype);
}

}  // namespace

absl::StatusOr<DLManagedTensor*> ToDlpack(const Tensor& tensor,
                                          const Stream& consumer) {
  if (tensor.storage().is_read_only()) {
    return InvalidArgument("ToDlpack: this %s borrows read-only memory",
                           tensor.Describe());
  }
  const Stream producer = tensor.storage().stream();
  if (producer != consumer) {
    const Event written = internal::OrderStreams(producer, consumer);
    if (written.IsReady()) {
      TANDEM_RETURN_IF_ERROR(Annotate(written.Wait(), "ToDlpack"));
    }
  }
  tensor.RecordStream(consumer);

  const Device device = producer.device();
  auto* exported =
      new ExportedTensor{tensor,
                         {tensor.shape().begin(), tensor.shape().end()},
                         {tensor.strides().begin(), tensor.strides().end()}};
  exported->managed = {
      .dl_tensor = {.data = tensor.data(),
                    .device = {device.has_host_memory() ? kDLCPU : kDLCUDA,
                               device.index()},
                    .ndim = tensor.ndim(),
                    .dtype = ToDlpackType(tensor.dtype()),
                    .shape = exported->shape.data(),
                    .strides = exported->strides.data(),
                    .byte_offset = 0},
      .manager_ctx = exported,
      .deleter = [](DLManagedTensor* self) {
        delete static_cast<ExportedTensor*>(self->manager_ctx);
      }};
  return &exported->managed;
}

absl::StatusOr<Tensor> FromDlpack(DLManagedTensor* managed,
                                  const Stream& stream) {
  absl::StatusOr<Tensor> tensor = ImportTensor(managed, stream);
  if (!tensor.ok()) return Annotate(tensor.status(), "FromDlpack");
  return tensor;
}

}  // namespace tandem
