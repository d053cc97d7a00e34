#ifndef TANDEM_C10D_STORE_CLIENT_CONNECTION_H_
#define TANDEM_C10D_STORE_CLIENT_CONNECTION_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/core/deadline.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

// A client's line to something that answers the TCPStore protocol, and the
// reading of replies from it.
// After any error it is out of step and must be dropped.
//
// Thread-compatible, except for Interrupt.
class StoreConnection {
 public:
  // The least time that the server gets to answer, whatever the deadline.
  // Without it, a short wait for a key that is already there would fail.
  static constexpr absl::Duration kGrace = absl::Milliseconds(500);

  virtual ~StoreConnection() = default;

  // Applies to the calls that follow.
  void set_deadline(Deadline deadline) { deadline_ = deadline; }

  // Asks, in place of a handshake, why the server hung up on `other`. OK if it
  // does not say.
  absl::Status AskWhyItDropped(const StoreConnection& other);

  // Introduces this client, and checks that a store answers.
  absl::Status Handshake();

  virtual absl::Status Send(std::string_view request) = 0;

  // For a request that has no reply: returns once the server has handled it.
  absl::Status SendAndConfirm(std::string request);

  // Sends a WAIT request. Returns false if the deadline passed first, in which
  // case the wait was withdrawn and the connection is still in step.
  absl::StatusOr<bool> Wait(std::string_view request);

  template <typename T>
  absl::StatusOr<T> Read() {
    T value = 0;
    TANDEM_RETURN_IF_ERROR(
        ReadInto(reinterpret_cast<char*>(&value), sizeof(value)));
    return value;
  }

  absl::StatusOr<std::string> ReadBytes();

  // Makes the current and all later calls fail. Thread-safe.
  virtual void Interrupt() = 0;

 protected:
  Deadline deadline() const { return deadline_; }

  // Returns whether there is something to receive by the deadline.
  virtual absl::StatusOr<bool> AwaitReply() = 0;

  // Receives at least one byte, and returns how many.
  virtual absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) = 0;

 private:
  static uint32_t NewId();

  absl::Status ReadInto(char* destination, size_t count);

  const uint32_t id_ = NewId();
  Deadline deadline_ = Deadline::Never();
  std::string input_;  // Received and not yet read.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_CONNECTION_H_
