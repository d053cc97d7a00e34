#ifndef TANDEM_C10D_NET_TRANSPORT_TRANSPORT_H_
#define TANDEM_C10D_NET_TRANSPORT_TRANSPORT_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/net/connection/handshake.h"
#include "tandem/c10d/operation.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d::net {

// The longest Flush of a transport that cannot tell whether its data has left,
// and must wait for each peer to answer. A stopped peer would hold it up for
// nothing.
inline constexpr absl::Duration kMaxBlindFlush = absl::Seconds(10);

// One send or receive on a Transport. Its owner keeps it, and its bytes, in
// place from Post until it is `done` or the transport has been aborted.
struct Message {
  int peer = 0;                             // Never the rank itself.
  Channel channel = Channel::kCollectives;  // That, or kTransfers.
  bool sends = false;
  // Never empty. A receive may have more room than its message needs.
  Bytes bytes;

  // Set by Poll. For a send it means that `bytes` may be reused, and that the
  // message arrives even if this rank then closes.
  bool done = false;

  Message* next = nullptr;  // For the transport's own use.
};

// Moves messages between the ranks of a group, and does nothing else: it knows
// no collective, deadline or cause of failure. NetworkBackend does the rest.
//
// Messages between two ranks on one channel match in the order of their
// posting. A send may not complete until its receive has been posted, but
// neither channel waits for the other. A message that is longer than its
// receive is an error.
//
// The caller drives: only Poll need move anything, and no method but the last
// two may block. Thread-compatible.
class Transport {
 public:
  virtual ~Transport() = default;

  // Returns the size of message into which large tensors are best cut. By
  // default two fit in a core's own cache. A transport that pays more for
  // each message should ask for larger ones.
  virtual size_t preferred_message_bytes() const { return size_t{512} << 10; }

  // Starts `message`, and connects to its peer if need be. Any error comes from
  // Poll or CheckLink.
  virtual void Post(Message& message) = 0;

  // Does a bounded amount of the work of the messages on `channel`, and returns
  // whether any moved. An error is one that no lost peer explains.
  virtual absl::StatusOr<bool> Poll(Channel channel) = 0;

  // Returns Unavailable, with the reason, if no message to `peer` (if `sends`)
  // or from it will complete any more. That must be so, soon, once the peer has
  // left and what it had sent has been received. It is not called on a fast
  // path.
  virtual absl::Status CheckLink(int peer, Channel channel, bool sends) = 0;

  // Arranges for the failure detector's event count to be notified when a Poll
  // of `channel` could move something. The caller polls once more, and then
  // sleeps.
  virtual void PrepareToSleep(Channel channel) = 0;

  // Blocks until the sends that are done no longer need this process, the group
  // has failed, or `deadline` has passed. Only Abort follows it.
  virtual void Flush(Deadline deadline) = 0;

  // Drops all connections, and returns once nothing touches any message or its
  // bytes. Only the destructor follows it.
  virtual void Abort() = 0;
};

// The messages that wait for one link, oldest first.
class MessageQueue {
 public:
  bool empty() const { return front_ == nullptr; }
  Message* front() const { return front_; }

  void Push(Message& message) {
    message.next = nullptr;
    (empty() ? front_ : back_->next) = &message;
    back_ = &message;
  }

  // Removes the oldest message, and marks it done.
  void CompleteFront() {
    Message& message = *front_;
    front_ = message.next;
    message.done = true;
  }

 private:
  Message* front_ = nullptr;
  Message* back_ = nullptr;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_TRANSPORT_TRANSPORT_H_
