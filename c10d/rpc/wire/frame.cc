#include "tandem/c10d/rpc/wire/frame.h"

#include "tandem/core/status.h"

namespace tandem::c10d::rpc::internal {
namespace {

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
  for (room_.remove_prefix(count); room_.empty();) {
    switch (std::exchange(part_, Part::kBlob)) {
      case Part::kHeader:
        TANDEM_RETURN_IF_ERROR(BeginFrame());
        part_ = Part::kBlobEntries;
        room_ = BytesOf(frame_.entries.data(), frame_.entries.size());
        break;
      case Part::kBlobEntries:
        part_ = Part::kReferences;
        room_ = BytesOf(frame_.references.data(), frame_.references.size());
        break;
      case Part::kReferences:
        part_ = Part::kBody;
        room_ = absl::MakeSpan(frame_.body);
        break;
      case Part::kBody:
      case Part::kBlob:
        if (frame_.blobs.size() == frame_.entries.size()) {
          part_ = Part::kHeader;
          room_ = BytesOf(&header_, 1);
          return std::exchange(frame_, {});
        }
        TANDEM_RETURN_IF_ERROR(BeginBlob());
    }
  }
  return std::nullopt;
}

absl::Status FrameParser::Spend(uint64_t count, size_t bytes_each) {
  if (count > left_ / bytes_each) {
    return DataLoss("a frame exceeds %d bytes", limit_);
  }
  left_ -= count * bytes_each;
  return absl::OkStatus();
}

absl::Status FrameParser::BeginFrame() {
  if (header_.kind > Kind::kGoodbye) {
    return DataLoss("%d is no kind of frame",
                    static_cast<uint32_t>(header_.kind));
  }
  left_ = limit_;
  TANDEM_RETURN_IF_ERROR(Spend(header_.num_blobs, sizeof(BlobEntry)));
  TANDEM_RETURN_IF_ERROR(Spend(header_.num_references, sizeof(ReferenceEntry)));
  TANDEM_RETURN_IF_ERROR(Spend(header_.body_bytes, 1));
  frame_ = {header_.kind, header_.id, header_.detail};
  frame_.entries.resize(header_.num_blobs);
  frame_.references.resize(header_.num_references);
  frame_.body.resize(header_.body_bytes);
  return absl::OkStatus();
}

absl::Status FrameParser::BeginBlob() {
  const BlobEntry& entry = frame_.entries[frame_.blobs.size()];
  TANDEM_RETURN_IF_ERROR(Spend(entry.bytes, 1));
  Storage& blob = frame_.blobs.emplace_back();
  if (entry.offset != BlobEntry::kFollows) return absl::OkStatus();
  TANDEM_ASSIGN_OR_RETURN(blob, allocator_.Allocate(entry.bytes));
  room_ = {static_cast<char*>(blob.data()), blob.size()};
  return absl::OkStatus();
}

}  // namespace tandem::c10d::rpc::internal
