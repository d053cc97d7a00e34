// Implements c10d/rpc/message.h: BaggageScope, and how Writer and Reader encode
// text, tensors and references.

#include "tandem/c10d/rpc/message.h"

#include "tandem/core/status.h"

namespace tandem::c10d::rpc {
namespace {

// A tensor of at least this size travels as a blob. A smaller one goes in the
// body, since copying it twice costs less than sharing a blob and getting it
// back. The reader applies the same threshold, so it is part of the wire
// format.
constexpr size_t kMinBlobBytes = size_t{32} << 10;

// What a blob or a reference counts towards the size limit for its entry in the
// frame: the larger of BlobEntry and ReferenceEntry.
constexpr size_t kEntryBytes = 24;

thread_local const internal::BaggageScope* innermost_scope = nullptr;

// Returns the error for a message that does not hold what its reader expects.
absl::Status Damaged() {
  return DataLoss(
      "the message is damaged, or a codec reads what it did not write");
}

// Returns a contiguous copy of `tensor` in `storage`. Blocks until the copy,
// which is ordered on the tensor's stream, is complete.
absl::StatusOr<Tensor> CopyInto(absl::StatusOr<Storage> storage,
                                const Tensor& tensor) {
  TANDEM_RETURN_IF_ERROR(storage.status());
  TANDEM_ASSIGN_OR_RETURN(
      Tensor copy,
      Tensor::View(*std::move(storage), tensor.shape(), tensor.dtype()));
  TANDEM_RETURN_IF_ERROR(
      copy.CopyFrom(tensor, tensor.storage().stream()).Wait());
  return copy;
}

}  // namespace

namespace internal {

BaggageScope::BaggageScope(std::shared_ptr<Baggage> baggage)
    : baggage_(std::move(baggage)),
      outer_(std::exchange(innermost_scope, this)) {}

BaggageScope::~BaggageScope() { innermost_scope = outer_; }

std::shared_ptr<Baggage> BaggageScope::Current() {
  return innermost_scope != nullptr ? innermost_scope->baggage_ : nullptr;
}

}  // namespace internal

bool Writer::Reserve(size_t bytes) {
  if (!status().ok()) return false;
  if (bytes <= limit_ - used_) {
    used_ += bytes;
    return true;
  }
  Fail(ResourceExhausted(
      "the %s has %d bytes or more, and max_message_bytes is %d",
      is_reply_ ? "reply" : "request", used_ + bytes, limit_));
  return false;
}

void Writer::WriteText(std::string_view text) {
  WritePlain<uint64_t>(text.size());
  if (Reserve(text.size())) message_.body += text;
}

void Writer::WriteTensor(const Tensor& tensor) {
  WritePlain(static_cast<uint8_t>(tensor.dtype()));
  WritePlain<uint64_t>(tensor.ndim());
  for (const int64_t extent : tensor.shape()) WritePlain(extent);
  const size_t bytes = tensor.nbytes();
  const bool is_blob = bytes >= kMinBlobBytes;
  if (bytes == 0 || !Reserve(bytes + (is_blob ? kEntryBytes : 0))) return;

  // A small tensor needs a temporary copy only if it is strided or on a device.
  const absl::StatusOr<Tensor> dense =
      is_blob ? CopyInto(blob_allocator_->NewBlob(bytes), tensor)
      : tensor.is_contiguous() && tensor.storage().is_cpu()
          ? tensor
          : CopyInto(Allocator().Allocate(bytes), tensor);
  if (!dense.ok()) return Fail(dense.status());
  if (is_blob) return message_.blobs.push_back(dense->storage());
  message_.body.append(dense->data<char>(), bytes);
}

void Writer::WriteReference(
    const std::shared_ptr<internal::RemoteReference>& reference) {
  if (reference == nullptr) {
    return Fail(InvalidArgument("a Remote refers to nothing"));
  }
  // A placeholder, since ReadCount expects every item to take a byte of the
  // body.
  WritePlain<uint8_t>(0);
  if (Reserve(kEntryBytes)) message_.references.push_back(reference);
}

absl::StatusOr<internal::Message> Writer::Finish() && {
  TANDEM_RETURN_IF_ERROR(status());
  return std::move(message_);
}

std::string_view Reader::ReadBytes(size_t count) {
  if (count > message_.body.size() - position_) Fail(Damaged());
  if (!status().ok()) return {};
  return std::string_view(message_.body)
      .substr(std::exchange(position_, position_ + count), count);
}

size_t Reader::ReadCount() {
  const auto count = ReadPlain<uint64_t>();
  if (count <= message_.body.size() - position_) return count;
  Fail(Damaged());
  return 0;
}

Tensor Reader::ReadTensor() {
  absl::StatusOr<Tensor> tensor = TryReadTensor();
  Fail(tensor.status());
  return std::move(tensor).value_or(Tensor());
}

absl::StatusOr<Tensor> Reader::TryReadTensor() {
  const auto dtype = static_cast<DType>(ReadPlain<uint8_t>());
  Dims shape(ReadCount());
  for (int64_t& extent : shape) extent = ReadPlain<int64_t>();
  TANDEM_RETURN_IF_ERROR(status());
  TANDEM_ASSIGN_OR_RETURN(const Footprint footprint,
                          FootprintOf(shape, {}, dtype));
  if (footprint.bytes >= kMinBlobBytes) {
    if (next_blob_ == message_.blobs.size()) return Damaged();
    return Tensor::View(std::move(message_.blobs[next_blob_++]), shape, dtype);
  }
  const std::string_view bytes = ReadBytes(footprint.bytes);
  TANDEM_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Empty(shape, dtype));
  bytes.copy(tensor.data<char>(), bytes.size());
  return tensor;
}

std::shared_ptr<internal::RemoteReference> Reader::ReadReference() {
  ReadPlain<uint8_t>();  // Skips the placeholder.
  if (next_reference_ == message_.references.size()) Fail(Damaged());
  if (!status().ok()) return nullptr;
  std::shared_ptr<internal::RemoteReference> reference =
      std::move(message_.references[next_reference_++]);
  if (reference == nullptr) {
    Fail(absl::NotFoundError("a Remote's value has been freed"));
  }
  return reference;
}

absl::Status Reader::Finish() const {
  TANDEM_RETURN_IF_ERROR(status());
  return position_ == message_.body.size() ? absl::OkStatus() : Damaged();
}

}  // namespace tandem::c10d::rpc
