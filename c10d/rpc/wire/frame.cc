#include "tandem/c10d/rpc/wire/frame.h"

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

std::string Frame::Encode() const {
  const FrameHeader header = {kind,
                              0,
                              static_cast<uint32_t>(entries.size()),
                              static_cast<uint32_t>(references.size()),
                              id,
                              detail,
                              body.size()};
  std::string bytes;
  bytes.reserve(sizeof(header) + body.size());
  Append(bytes, &header, 1);
  Append(bytes, entries.data(), entries.size());
  Append(bytes, references.data(), references.size());
  bytes += body;
  return bytes;
}

absl::StatusOr<std::optional<Frame>> FrameParser::Advance(size_t count) {
  // Each turn of the loop leaves a complete section for the next, which may be
  // empty. Blobs follow the body and each other, so kBlob is the default.
  for (destination_.remove_prefix(count); destination_.empty();) {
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
        destination_ = absl::MakeSpan(frame_.body);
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
  if (header_.kind > Kind::kShutdown) {
    return DataLoss("%d is no kind of frame",
                    static_cast<uint32_t>(header_.kind));
  }
  remaining_bytes_ = limit_;
  TANDEM_RETURN_IF_ERROR(Charge(header_.num_blobs, sizeof(BlobEntry)));
  TANDEM_RETURN_IF_ERROR(
      Charge(header_.num_references, sizeof(ReferenceEntry)));
  TANDEM_RETURN_IF_ERROR(Charge(header_.body_bytes, 1));
  frame_ = {header_.kind, header_.id, header_.detail};
  frame_.entries.resize(header_.num_blobs);
  frame_.references.resize(header_.num_references);
  frame_.body.resize(header_.body_bytes);
  return absl::OkStatus();
}

absl::Status FrameParser::BeginBlob() {
  const BlobEntry& entry = frame_.entries[frame_.blobs.size()];
  TANDEM_RETURN_IF_ERROR(Charge(entry.bytes, 1));
  Storage& blob = frame_.blobs.emplace_back();
  if (entry.offset != BlobEntry::kInline) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(blob, allocator_.Allocate(entry.bytes));
  destination_ = {static_cast<char*>(blob.data()), blob.size()};
  return absl::OkStatus();
}

}  // namespace tandem::c10d::rpc::internal
