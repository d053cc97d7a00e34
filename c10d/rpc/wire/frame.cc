#include "tandem/c10d/rpc/wire/frame.h"

#include <new>

#include "tandem/core/status.h"

namespace tandem::c10d::rpc::internal {
namespace {

// Appends the raw bytes of `count` values.
template <typename T>
void Append(std::string& bytes, const T* values, size_t count) {
  if (count > 0) {
    bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }
}

}  // namespace

std::string Frame::Encode(bool includes_body) const {
  const FrameHeader header = {kind,
                              credit.window,
                              credit.bytes,
                              static_cast<uint32_t>(entries.size()),
                              static_cast<uint32_t>(references.size()),
                              id,
                              detail,
                              body.size()};
  std::string bytes;
  bytes.reserve(sizeof(header) + (includes_body ? body.size() : 0));
  Append(bytes, &header, 1);
  Append(bytes, entries.data(), entries.size());
  Append(bytes, references.data(), references.size());
  if (includes_body) bytes += body;
  return bytes;
}

absl::StatusOr<std::optional<Frame>> FrameParser::Advance(size_t count) {
  // Each turn of the loop leaves a complete section for the next, which may be
  // empty. Blobs follow the body and each other, so kBlob is the default.
  for (destination_.remove_prefix(count); destination_.empty();) {
    if (bytes_to_skip_ > 0) {
      destination_ = absl::MakeSpan(skipped_).subspan(0, bytes_to_skip_);
      bytes_to_skip_ -= destination_.size();
      break;
    }
    switch (std::exchange(section_, Section::kBlob)) {
      case Section::kHeader:
        TANDEM_RETURN_IF_ERROR(BeginFrame());
        section_ = Section::kBlobEntries;
        destination_ = BytesOf(frame_.entries.data(), frame_.entries.size());
        break;
      case Section::kBlobEntries:
        section_ = Section::kReferences;
        destination_ =
            BytesOf(frame_.references.data(), frame_.references.size());
        break;
      case Section::kReferences:
        section_ = Section::kBody;
        BeginBody();
        break;
      case Section::kBody:
      case Section::kBlob:
        if (frame_.blobs.size() == frame_.entries.size()) {
          section_ = Section::kHeader;
          destination_ = BytesOf(&header_, 1);
          return std::exchange(frame_, {});
        }
        TANDEM_RETURN_IF_ERROR(BeginBlob());
    }
  }
  return std::nullopt;
}

absl::Status FrameParser::Charge(uint64_t count, size_t bytes_each) {
  if (count > remaining_bytes_ / bytes_each) {
    return DataLoss("a frame exceeds %d bytes", limit_);
  }
  remaining_bytes_ -= count * bytes_each;
  return absl::OkStatus();
}

absl::Status FrameParser::BeginFrame() {
  if (header_.window > kReplyWindow) {
    return DataLoss("%d is no window", header_.window);
  }
  if (header_.kind > Kind::kCredit) {
    return DataLoss("%d is no kind of frame",
                    static_cast<uint32_t>(header_.kind));
  }
  remaining_bytes_ = limit_;
  TANDEM_RETURN_IF_ERROR(Charge(header_.num_blobs, sizeof(BlobEntry)));
  TANDEM_RETURN_IF_ERROR(
      Charge(header_.num_references, sizeof(ReferenceEntry)));
  TANDEM_RETURN_IF_ERROR(Charge(header_.body_bytes, 1));
  frame_ = {header_.kind, header_.id, header_.detail};
  frame_.credit = {header_.window, header_.credit_bytes};
  frame_.entries.resize(header_.num_blobs);
  frame_.references.resize(header_.num_references);
  return absl::OkStatus();
}

void FrameParser::BeginBody() {
  try {
    frame_.body.resize(header_.body_bytes);
    destination_ = absl::MakeSpan(frame_.body);
  } catch (const std::bad_alloc&) {
    Skip(header_.body_bytes);
  }
}

absl::Status FrameParser::BeginBlob() {
  const BlobEntry& entry = frame_.entries[frame_.blobs.size()];
  TANDEM_RETURN_IF_ERROR(Charge(entry.bytes, 1));
  Storage& blob = frame_.blobs.emplace_back();
  if (entry.offset != BlobEntry::kInline) return absl::OkStatus();
  if (absl::StatusOr<Storage> memory = allocator_.Allocate(entry.bytes);
      memory.ok()) {
    blob = *std::move(memory);
    destination_ = {static_cast<char*>(blob.data()), blob.size()};
  } else {
    Skip(entry.bytes);
  }
  return absl::OkStatus();
}

void FrameParser::Skip(uint64_t bytes) {
  bytes_to_skip_ = bytes;
  frame_.unallocated_bytes += bytes;
}

}  // namespace tandem::c10d::rpc::internal
