// The two collections that MessageMatcher searches: the receives that wait for
// a message, and the messages that wait for a receive. Every method takes
// constant time on average, however many entries there are.
//
// A receive fits a message if it has the message's tag, and its peer is the
// sender or kAnyRank.

#ifndef TANDEM_C10D_MATCHING_MATCH_QUEUES_H_
#define TANDEM_C10D_MATCHING_MATCH_QUEUES_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tandem/c10d/operation.h"

namespace tandem::c10d {

// A rank, or kAnyRank, and a tag.
using PeerAndTag = std::pair<int, int>;

// A transfer and the operation that it belongs to, or two nulls for none.
struct PendingTransfer {
  explicit operator bool() const { return transfer != nullptr; }

  Operation* operation = nullptr;
  Transfer* transfer = nullptr;
};

// The receives that have no message yet.
//
// Receives are queued by peer and tag. The oldest that fits a message is thus
// at the front of one of two queues: the sender's, or that of kAnyRank. A
// receive that is added while there is no other stays outside the queues, which
// spares the common case all hashing and allocation.
//
// Thread-compatible.
class UnmatchedReceives {
 public:
  bool empty() const { return !oldest_ && queues_.empty(); }

  void Add(PendingTransfer receive) {
    if (empty()) {
      oldest_ = receive;
    } else {
      Enqueue(receive);
    }
  }

  // Removes and returns the oldest receive that fits a message from `sender`
  // with `tag`, if there is one.
  PendingTransfer Take(int sender, int tag) {
    const Transfer* const oldest = oldest_.transfer;
    if (oldest != nullptr && oldest->tag == tag &&
        (oldest->peer == sender || oldest->peer == kAnyRank)) {
      return std::exchange(oldest_, {});
    }
    return Dequeue(sender, tag);
  }

 private:
  struct Entry {
    PendingTransfer receive;
    uint64_t number;  // How many receives were queued before this one.
  };

  // Enqueue and Dequeue are Add and Take for the receives in `queues_`.
  [[gnu::noinline]] void Enqueue(PendingTransfer receive);
  [[gnu::noinline]] PendingTransfer Dequeue(int sender, int tag);

  // If set, it is older than all receives in `queues_`.
  PendingTransfer oldest_;

  // Each queue is oldest first, and is erased when it becomes empty.
  absl::flat_hash_map<PeerAndTag, std::list<Entry>> queues_;
  uint64_t next_number_ = 0;

  // List nodes for Enqueue to reuse, so that a loop with a few receives pending
  // allocates nothing.
  std::list<Entry> spare_nodes_;
};

// A message that has been read in full before any receive matched it.
struct UnexpectedMessage {
  int sender;
  int tag;
  DType dtype;
  size_t bytes;  // The size of the payload.
  std::unique_ptr<std::byte[]> payload;
};

// The unexpected messages. Each is in two queues: that of its tag, for a
// receive from any rank, and that of its sender and tag.
//
// Thread-compatible.
class UnexpectedMessages {
 public:
  bool empty() const { return by_tag_.empty(); }

  void Add(UnexpectedMessage message);

  // Removes and returns the oldest message that fits a receive from `peer` with
  // `tag`, if there is one. `peer` may be kAnyRank.
  std::optional<UnexpectedMessage> Take(int peer, int tag);

 private:
  using Messages = std::list<UnexpectedMessage>;

  // Each queue is oldest first, and is erased when it becomes empty. The
  // iterators point into the lists of `by_tag_`, and stay valid when a rehash
  // moves those lists.
  absl::flat_hash_map<int, Messages> by_tag_;
  absl::flat_hash_map<PeerAndTag, std::list<Messages::iterator>> by_sender_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MATCHING_MATCH_QUEUES_H_
