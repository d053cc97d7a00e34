// Sends and receives for a backend that has an ordered byte stream to each
// peer. The backend implements Links, and passes every operation that is not a
// collective to a MessageMatcher.

#ifndef TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_
#define TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/matching/match_queues.h"
#include "tandem/core/os/limits.h"

namespace tandem::c10d {

// An ordered stream of bytes to each peer, and one from each peer. No method
// may block.
//
// A message's header and its payload are passed in separate calls, by the
// writer and the reader alike, so an implementation may treat each as one unit.
class Links {
 public:
  virtual ~Links() = default;

  // Write sends a prefix of `bytes` to `peer`, and Read fills a prefix of
  // `bytes` from `peer`. Each returns the prefix's length, which may be 0. The
  // next call for that peer and direction is given the rest of the same bytes.
  //
  // With a header, `next` is its payload, which the link may start to send too.
  // It is still passed to the following call. Otherwise `next` is empty.
  virtual size_t Write(int peer, Bytes bytes, Bytes next) = 0;
  virtual size_t Read(int peer, Bytes bytes) = 0;

  // Returns whether the stream to `peer` (if `sends`) or from it has ended.
  // Bytes that have already arrived may still be read, but nothing more will
  // move.
  virtual bool HasEnded(int peer, bool sends) const = 0;
};

// Implements sends and receives, with tags and from any rank, on top of Links.
//
// A message is a MessageHeader followed by its payload. Messages to one peer
// are written one at a time, in the order in which they were begun. An incoming
// message matches the oldest unmatched receive that has its tag and accepts its
// sender.
//
// A peer's link is read only while some receive could use a message from that
// peer. Until then messages wait in the link, so that normally a payload goes
// straight into its receive. If the message at the front matches no receive,
// the wanted one may be behind it. The front one is then an unexpected message:
// it is read into a buffer on the heap, and copied out when its receive is
// begun.
//
// A new receive takes the oldest unexpected message that fits it, so messages
// with the same sender and tag are received in the order sent. No unexpected
// message ever fits an unmatched receive.
//
// The cost of a transfer, and of a call to Advance, does not depend on how many
// transfers or messages are pending.
//
// Thread-compatible: a backend calls it under the group's lock.
class MessageMatcher {
 public:
  // The most payload that is buffered for unexpected messages. A message that
  // does not fit stays in its link, and blocks those behind it until it is
  // received.
  static constexpr size_t kMaxUnexpectedBytes = size_t{1} << 30;

  MessageMatcher(Links& links, int rank, int ranks)
      : links_(links), rank_(rank), peers_(ranks) {}

  // Begin, Advance and AreTransfersQuiet implement the Backend methods of those
  // names. Advance moves all pending transfers, and not only those of
  // `operation`.
  void Begin(Operation& operation);
  absl::StatusOr<Progress> Advance(Operation& operation);
  bool AreTransfersQuiet() const { return unreported_ == 0; }

  // Implements Backend::ReportFinishedTo.
  void ReportFinishedTo(std::vector<const Operation*>& finished) {
    finished_ = &finished;
  }

  // Returns a peer whose link has ended although a pending transfer needs it,
  // or nullopt. A receive from any rank counts only once all peers' links have
  // ended.
  std::optional<int> FindLostPeer() const;

  // Returns the peers whose loss FindLostPeer would report next: those that a
  // pending transfer names, and for a receive from any rank, the first whose
  // link has not ended.
  std::vector<int> AwaitedPeers() const;

 private:
  // A `dtype_code` that no DType has. It marks a header that is not filled in
  // yet.
  static constexpr uint32_t kNoHeader = UINT8_MAX;

  // Whether an operation with at most this many transfers is done is found by
  // checking them all, which is faster than a count in a hash table.
  static constexpr size_t kMaxScannedTransfers = 8;

  // What precedes each message's payload on a link.
  struct MessageHeader {
    DType dtype() const { return static_cast<DType>(dtype_code); }

    uint64_t bytes;  // The size of the payload.
    int32_t tag;
    uint32_t dtype_code;
  };

  // The message that is being written to a link or read from it, and how many
  // bytes of its header and payload have moved so far.
  struct TransferProgress {
    MessageHeader header = {.dtype_code = kNoHeader};
    size_t header_bytes = 0;
    size_t payload_bytes = 0;
  };

  // The state of the two links to and from one peer.
  struct Peer {
    // The sends, oldest first. The first `finished_sends` are done and await
    // removal, but never all are. A deque would allocate as it moves on, even
    // with only one send pending.
    std::vector<PendingTransfer> sends;
    size_t finished_sends = 0;
    TransferProgress outgoing;  // Of the oldest unfinished send.

    // How many of the unmatched receives name this peer.
    size_t unmatched_receives = 0;

    TransferProgress incoming;

    // Where the incoming payload goes, once its header has been read: into the
    // matching receive, or else into a buffer. At most one of the two is set.
    PendingTransfer receive;
    std::unique_ptr<std::byte[]> unexpected_payload;
  };

  // Adds `receive` to the unmatched receives, unless TryUnexpected matches it.
  void BeginReceive(PendingTransfer receive);

  // Gives `receive` the oldest unexpected message that fits it, and returns
  // whether there was one. An error goes to `begin_status_`.
  [[gnu::noinline]] bool TryUnexpected(PendingTransfer receive);

  // Writes and reads once on each link that has a transfer waiting. Returns
  // whether anything moved.
  absl::StatusOr<bool> AdvanceAllLinks();

  // Writes what it can of the oldest send to `rank`. Returns whether anything
  // moved.
  bool Write(int rank);

  // Reads what it can of the next message from `rank`. Returns whether anything
  // moved.
  absl::StatusOr<bool> Read(int rank);

  // Removes and returns the oldest unmatched receive that fits a message from
  // `sender` with `tag`, if there is one.
  PendingTransfer TakeMatchingReceive(int sender, int tag);

  // Sets the `peer` of `receive` to `sender`. Returns an error instead if the
  // receive differs from its message, which has `bytes` bytes of `dtype`.
  absl::Status Accept(Transfer& receive, int sender, DType dtype,
                      size_t bytes) const;

  // Copies `message` into `receive` and finishes that, unless Accept fails.
  absl::Status Deliver(const UnexpectedMessage& message,
                       PendingTransfer receive);

  // Returns the counter of unmatched receives that name `rank`, which may be
  // kAnyRank.
  size_t& UnmatchedCountFor(int rank) {
    return rank == kAnyRank ? unmatched_from_any_
                            : peers_[rank].unmatched_receives;
  }

  // Marks the transfer as done, and calls OnFinished if it was the last of its
  // operation.
  void MarkDone(PendingTransfer pending);

  // Counts and reports an operation all of whose transfers are done.
  void OnFinished(const Operation& operation);

  // Returns whether all transfers of `operation`, which has been begun, are
  // done.
  bool IsDone(const Operation& operation) const;

  // BeginBatch, CountDone and IsBatchDone track an operation that does not have
  // exactly one transfer. They are out of line to keep the common case short.
  // CountDone notes that one more transfer is done, and returns whether all
  // are.
  [[gnu::noinline]] void BeginBatch(const Operation& batch);
  [[gnu::noinline]] bool CountDone(const Operation& batch);
  [[gnu::noinline]] bool IsBatchDone(const Operation& batch) const;

  Links& links_;
  const int rank_;
  std::vector<Peer> peers_;  // Indexed by rank.

  UnmatchedReceives unmatched_receives_;
  UnexpectedMessages unexpected_;

  // The first error in Begin, which cannot fail, for Advance to return.
  absl::Status begin_status_;

  // How many transfers are not done, for each unfinished operation that has
  // more than kMaxScannedTransfers.
  absl::flat_hash_map<const Operation*, size_t> transfers_left_;

  // The argument of ReportFinishedTo, or null.
  std::vector<const Operation*>* finished_ = nullptr;

  // The operation of the Advance in progress, which needs no report, or null.
  const Operation* advancing_ = nullptr;

  // The total size of the buffers of unexpected messages, complete or not.
  size_t unexpected_bytes_ = 0;
  // Unexpected messages may also take no more than a quarter of this.
  const size_t memory_bytes_ = UsableMemoryBytes();

  // How many of the unmatched receives accept any rank.
  size_t unmatched_from_any_ = 0;

  // How many operations are done although Advance has not yet returned kDone
  // for them.
  size_t unreported_ = 0;

  // The rank whose links are served first. It rotates while there is a receive
  // from any rank, so that no sender is starved.
  int first_rank_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_
