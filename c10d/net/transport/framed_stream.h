#ifndef TANDEM_C10D_NET_TRANSPORT_FRAMED_STREAM_H_
#define TANDEM_C10D_NET_TRANSPORT_FRAMED_STREAM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/net/transport/byte_stream.h"
#include "tandem/c10d/net/transport/transport.h"

namespace tandem::c10d::net {

// Carries messages over a ByteStream, each as its 64-bit length and its bytes.
//
// All queued sends go out in one write. Small messages are read ahead into a
// buffer, so that one read fetches several, with their lengths. A large one is
// read straight into its receive. Nothing is read while no receive is posted.
//
// Thread-compatible.
class FramedStream {
 public:
  // Queues `message`, which moves once there is a stream.
  void Post(Message& message) {
    (message.sends ? sends_ : receives_).Push(message);
  }

  // The stream, or null until it is set.
  ByteStream* stream() const { return stream_.get(); }
  void set_stream(std::unique_ptr<ByteStream> stream) {
    stream_ = std::move(stream);
  }

  // Ends both directions with `reason`, for a stream that could not be had.
  void End(const absl::Status& reason) { send_end_ = receive_end_ = reason; }

  // Returns Unavailable if that direction has ended, and otherwise OK.
  const absl::Status& end(bool sends) const {
    return sends ? send_end_ : receive_end_;
  }

  bool is_idle() const { return sends_.empty() && receives_.empty(); }

  // Each returns whether there are such messages, and they can still move.
  bool wants_to_write() const { return !sends_.empty() && send_end_.ok(); }
  bool wants_to_read() const { return !receives_.empty() && receive_end_.ok(); }

  // Writes and reads once, and returns whether any message moved. The end of a
  // direction is not an error.
  absl::StatusOr<bool> Poll();

 private:
  using Length = uint64_t;

  absl::StatusOr<bool> Write();
  absl::StatusOr<bool> Read();

  // Moves the bytes that were read ahead into the receives, and completes those
  // that are full. Returns whether any moved.
  absl::StatusOr<bool> DrainReadAhead();

  std::unique_ptr<ByteStream> stream_;
  absl::Status send_end_;
  absl::Status receive_end_;

  MessageQueue sends_;
  size_t written_ = 0;  // Of the oldest send, counting its length.

  MessageQueue receives_;
  // The length of the oldest receive's message, or 0 until that is known, and
  // how much of it has arrived.
  Length incoming_length_ = 0;
  size_t received_ = 0;
  // The bytes that were read ahead are those from `begin_` to `end_`.
  std::unique_ptr<std::byte[]> read_ahead_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_TRANSPORT_FRAMED_STREAM_H_
