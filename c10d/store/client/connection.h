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
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/deadline.h"
#include "tandem/core/status.h"

namespace tandem::c10d {

// A client's state for its writes to a server with a journal. Each connection
// starts a session. If it breaks during a write, its session moves to the
// connection on which the write is sent again.
struct WriteSession {
  // The tag of the latest write.
  protocol::WriteTag tag;
  // The position that the server reported last.
  uint64_t server_position = 0;
  // Whether the latest write has been sent, and its reply not yet read in full.
  bool is_unanswered = false;
};

// A client's connection to something that answers the TCPStore protocol: a
// server over a socket, or a LocalTable. Subclasses move the bytes. This class
// adds the handshake, the tags of writes, cancellable waits and the reading of
// replies.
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

  // Works like Handshake, and also asks whether the server has a journal. If
  // so, starts a session and returns the store's id. Only that case takes a
  // second round trip.
  absl::StatusOr<std::optional<uint64_t>> HandshakeAndFindJournal();

  // Sends the bytes of one or more requests.
  virtual absl::Status Send(std::string_view request) = 0;

  // Sends a request. If it is a write and this connection has a session, tags
  // it and reads the server's receipt. While has_unanswered_write(), `request`
  // must be that write, and gets the same tag. Returns Unknown if the server
  // has forgotten what became of it.
  absl::Status SendRequest(std::string_view request);

  // Empty unless the server has a journal.
  std::optional<WriteSession>& session() { return session_; }

  bool has_unanswered_write() const {
    return session_ && session_->is_unanswered;
  }

  // Records that the whole reply to the latest write has been read.
  void MarkWriteAnswered() {
    if (session_) session_->is_unanswered = false;
  }

  // Sends a request that has no reply, and blocks until the server has handled
  // it. It learns that from the receipt for a tagged write, and otherwise from
  // the reply to a PING sent after the request.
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

  // Returns whether the server is known to have hung up. Does not wait.
  virtual bool HasHungUp() const { return false; }

  // Makes a call that is waiting for the server, and any later such call, fail.
  // Thread-safe.
  virtual void Interrupt() = 0;

 protected:
  Deadline deadline() const { return deadline_; }

  // Makes later calls fail with Unavailable if the server's host falls silent.
  // It is called only for a server with a journal, to which the caller can then
  // reconnect. With any other, riding out an outage of the network is better.
  virtual void WatchForSilence() {}

  // Blocks until there are bytes to receive. Returns false if the deadline
  // passes first.
  virtual absl::StatusOr<bool> AwaitReply() = 0;

  // Receives at least one byte into `buffer`, and returns how many.
  virtual absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) = 0;

 private:
  // Returns a number that is very likely to differ between connections.
  static uint32_t NewId();

  // Returns whether SendRequest gives `request` a tag.
  bool NeedsTag(std::string_view request) const;

  // Reads exactly `count` bytes of the reply.
  absl::Status ReadInto(char* destination, size_t count);

  // The number in this connection's PINGs, by which the server identifies it.
  const uint32_t id_ = NewId();
  Deadline deadline_ = Deadline::Never();
  // Bytes that have been received but not yet read.
  std::string input_;
  std::optional<bool> reads_missing_keys_;  // Empty until the server is asked.
  std::optional<WriteSession> session_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_STORE_CLIENT_CONNECTION_H_
