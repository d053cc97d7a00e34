#ifndef TANDEM_C10D_STORE_CLIENT_CONNECTION_H_
#define TANDEM_C10D_STORE_CLIENT_CONNECTION_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/deadline.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

// A client's connection to something that answers the TCPStore protocol: a
// server over a socket, or a LocalTable. Subclasses move the bytes. This class
// adds the handshake, cancellable waits and the reading of replies.
//
// After any error, replies may no longer line up with requests, so the
// connection must be discarded.
//
// Thread-compatible, except for Interrupt.
class StoreConnection {
 public:
  virtual ~StoreConnection() = default;

  // Sets the deadline for the calls that follow.
  void set_deadline(Deadline deadline) { deadline_ = deadline; }

  // Asks the server why it hung up on `other`. Returns that reason as an error,
  // or OK if the server gives none. Call it on a new connection, instead of
  // Handshake. See protocol::kRefusalPrefix.
  absl::Status QueryRefusalReason(const StoreConnection& other);

  // Sends the protocol's opening request, and checks that a store answers.
  // Returns DataLoss if something else does.
  absl::Status Handshake();

  // Sends the bytes of one or more requests.
  virtual absl::Status Send(std::string_view request) = 0;

  // Sends a request that has no reply, and blocks until the server has handled
  // it. It learns that from the reply to a PING sent after the request.
  absl::Status SendAndConfirm(std::string request);

  // Returns whether the server allows MULTI_GET of a missing key. The first
  // call asks it: see protocol::kReadsMissingKeys.
  absl::StatusOr<bool> ReadsMissingKeys();

  // Sends a WAIT or BARRIER request, and blocks until the server ends the wait.
  // Returns false if the deadline passes first; the wait is then cancelled, and
  // the connection is still usable. Extends the deadline to at least
  // GracePeriod() from then.
  absl::StatusOr<bool> Wait(std::string_view request);

  // Works like Wait, for a request that has been sent already.
  absl::StatusOr<bool> AwaitEndOfWait();

  // Reads an integer from the reply.
  template <typename T>
  absl::StatusOr<T> Read() {
    T value = 0;
    TANDEM_RETURN_IF_ERROR(
        ReadInto(reinterpret_cast<char*>(&value), sizeof(value)));
    return value;
  }

  // Reads a length-prefixed key or value from the reply.
  absl::StatusOr<std::string> ReadBytes();

  // Makes a call that is waiting for the server, and any later such call, fail.
  // Thread-safe.
  virtual void Interrupt() = 0;

 protected:
  Deadline deadline() const { return deadline_; }

  // Blocks until there are bytes to receive. Returns false if the deadline
  // passes first.
  virtual absl::StatusOr<bool> AwaitReply() = 0;

  // Receives at least one byte into `buffer`, and returns how many.
  virtual absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) = 0;

 private:
  // Returns a number that is very likely to differ between connections.
  static uint32_t NewId();

  // Reads exactly `count` bytes of the reply.
  absl::Status ReadInto(char* destination, size_t count);

  // The number in this connection's PINGs, by which the server identifies it.
  const uint32_t id_ = NewId();
  Deadline deadline_ = Deadline::Never();
  // Bytes that have been received but not yet read.
  std::string input_;
  std::optional<bool> reads_missing_keys_;  // Empty until the server is asked.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_CONNECTION_H_
