#include "tandem/c10d/net/transport/framed_stream.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// The size of the read-ahead buffer. Copying this much costs about as much as
// another system call.
constexpr size_t kReadAheadBytes = size_t{16} << 10;

// The most messages that one write carries.
constexpr size_t kMaxMessagesPerWrite = 16;

// Returns the count in `result`. If it says that a direction has ended, stores
// that in `end` and returns 0.
absl::StatusOr<size_t> CountOrEnd(absl::StatusOr<size_t> result,
                                  absl::Status& end) {
  if (result.ok() || !absl::IsUnavailable(result.status())) return result;
  end = result.status();
  return 0;
}

}  // namespace

absl::StatusOr<bool> FramedStream::Poll() {
  if (stream_ == nullptr) return false;
  bool wrote = false;
  if (wants_to_write()) {
    TANDEM_ASSIGN_OR_RETURN(wrote, Write());
  }
  if (!wants_to_read()) return wrote;
  TANDEM_ASSIGN_OR_RETURN(const bool read, Read());
  return wrote || read;
}

absl::StatusOr<bool> FramedStream::Write() {
  std::array<Length, kMaxMessagesPerWrite> lengths;
  std::array<iovec, 2 * kMaxMessagesPerWrite> pieces;
  size_t count = 0;
  size_t skip = written_;
  const auto add = [&](void* data, size_t bytes) {
    const size_t skipped = std::min(skip, bytes);
    skip -= skipped;
    if (skipped == bytes) return;
    pieces[count++] = {static_cast<std::byte*>(data) + skipped,
                       bytes - skipped};
  };
  const Message* message = sends_.front();
  for (size_t i = 0; i < lengths.size() && message != nullptr; ++i) {
    lengths[i] = message->bytes.size();
    add(&lengths[i], sizeof(Length));
    add(message->bytes.data(), message->bytes.size());
    message = message->next;
  }
  TANDEM_ASSIGN_OR_RETURN(
      const size_t bytes,
      CountOrEnd(stream_->Write({pieces.data(), count}), send_end_));
  written_ += bytes;
  while (!sends_.empty() &&
         written_ >= sizeof(Length) + sends_.front()->bytes.size()) {
    written_ -= sizeof(Length) + sends_.front()->bytes.size();
    sends_.CompleteFront();
  }
  return bytes > 0;
}

absl::StatusOr<bool> FramedStream::Read() {
  if (read_ahead_ == nullptr) {
    read_ahead_ = std::make_unique_for_overwrite<std::byte[]>(kReadAheadBytes);
  }
  TANDEM_ASSIGN_OR_RETURN(const bool drained, DrainReadAhead());
  if (receives_.empty()) return drained;

  // What is left is at most the start of a length.
  std::memmove(read_ahead_.get(), read_ahead_.get() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  // After a large message, the next is most likely large too, so only its
  // length is read ahead.
  const Bytes target = receives_.front()->bytes;
  const size_t rest = incoming_length_ - received_;
  const size_t ahead =
      target.size() > kReadAheadBytes ? sizeof(Length) : kReadAheadBytes;
  const std::array<iovec, 2> pieces = {
      {{target.data() + received_, rest},
       {read_ahead_.get() + end_, ahead - end_}}};
  TANDEM_ASSIGN_OR_RETURN(
      const size_t bytes,
      CountOrEnd(stream_->Read(absl::MakeSpan(pieces).last(rest > 0 ? 2 : 1)),
                 receive_end_));
  if (bytes == 0) return drained;
  received_ += std::min(bytes, rest);
  end_ += bytes - std::min(bytes, rest);
  TANDEM_RETURN_IF_ERROR(DrainReadAhead().status());
  return true;
}

absl::StatusOr<bool> FramedStream::DrainReadAhead() {
  const size_t begin_before = begin_;
  while (!receives_.empty()) {
    const Message& receive = *receives_.front();
    if (incoming_length_ == 0) {
      if (end_ - begin_ < sizeof(Length)) break;
      Length length = 0;
      std::memcpy(&length, &read_ahead_[begin_], sizeof(length));
      if (length == 0 || length > receive.bytes.size()) {
        return Blame(DataLoss("rank %d sent a message of %d bytes, where 1 to "
                              "%d were expected",
                              receive.peer, length, receive.bytes.size()),
                     {receive.peer});
      }
      incoming_length_ = length;
      begin_ += sizeof(Length);
    }
    const size_t bytes = std::min(end_ - begin_, incoming_length_ - received_);
    std::copy_n(read_ahead_.get() + begin_, bytes,
                receive.bytes.begin() + received_);
    begin_ += bytes;
    received_ += bytes;
    if (received_ < incoming_length_) break;
    incoming_length_ = received_ = 0;
    receives_.CompleteFront();
  }
  return begin_ != begin_before;
}

}  // namespace tandem::c10d::net
