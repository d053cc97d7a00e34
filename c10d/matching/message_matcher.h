// Sends and receives for a backend that has an ordered byte stream to each
// peer. The backend implements Links, and passes every operation that is not a
// collective to a MessageMatcher.

#ifndef TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_
#define TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/backend.h"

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
  virtual size_t Write(int peer, Bytes bytes) = 0;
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
// New receives are matched against the unexpected messages before any link is
// read, so messages with the same sender and tag are received in the order
// sent.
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

  // Returns a peer whose link has ended although a pending transfer needs it,
  // or nullopt. A receive from any rank counts only once all peers' links have
  // ended.
  std::optional<int> FindLostPeer() const;

 private:
  // A `dtype_code` that no DType has. It marks a header that is not filled in
  // yet.
  static constexpr uint32_t kNoHeader = UINT8_MAX;

  // What precedes each message's payload on a link.
  struct MessageHeader {
    DType dtype() const { return static_cast<DType>(dtype_code); }

    uint64_t bytes;  // The size of the payload.
    int32_t tag;
    uint32_t dtype_code;
  };

  // A message that has been read in full before any receive matched it.
  struct UnexpectedMessage {
    int sender;
    MessageHeader header;
    std::unique_ptr<std::byte[]> bytes;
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
    std::deque<Transfer*> sends;  // Unfinished, oldest first.
    TransferProgress outgoing;    // Of the first of `sends`.

    // How many of the unmatched receives name this peer.
    size_t unmatched_receives = 0;

    TransferProgress incoming;

    // Where the incoming payload goes, once its header has been read: into the
    // matching receive, or else into a buffer. At most one of the two is set.
    Transfer* receive = nullptr;
    std::unique_ptr<std::byte[]> unexpected_payload;
  };

  // Delivers unexpected messages, and then writes and reads once on each link
  // that has a transfer waiting. Returns whether anything moved.
  absl::StatusOr<bool> AdvanceAllLinks();

  // Writes what it can of the oldest send to `rank`. Returns whether anything
  // moved.
  bool Write(int rank);

  // Reads what it can of the next message from `rank`. Returns whether anything
  // moved.
  absl::StatusOr<bool> Read(int rank);

  // Removes and returns the oldest unmatched receive for this message, with its
  // `peer` set to `sender`. Returns null if there is none, and an error if its
  // type or size differs from the message's.
  absl::StatusOr<Transfer*> TakeMatchingReceive(int sender,
                                                const MessageHeader& header);

  // Copies each unexpected message that has a matching receive into it.
  absl::Status DeliverUnexpected();

  // Returns the counter of unmatched receives that name `rank`, which may be
  // kAnyRank.
  size_t& UnmatchedCountFor(int rank) {
    return rank == kAnyRank ? unmatched_from_any_
                            : peers_[rank].unmatched_receives;
  }

  void MarkDone(Transfer& transfer) {
    transfer.done = true;
    ++unreported_;
  }

  Links& links_;
  const int rank_;
  std::vector<Peer> peers_;  // Indexed by rank.

  // The receives that have no message yet, oldest first.
  std::deque<Transfer*> unmatched_receives_;

  std::list<UnexpectedMessage> unexpected_;  // Oldest first.

  // Whether a receive or an unexpected message has been added since the last
  // DeliverUnexpected.
  bool unexpected_may_match_ = false;

  // The total size of the buffers of unexpected messages, complete or not.
  size_t unexpected_bytes_ = 0;

  // How many of the unmatched receives accept any rank.
  size_t unmatched_from_any_ = 0;

  // How many transfers are done although Advance has not yet returned kDone for
  // their operation.
  size_t unreported_ = 0;

  // The rank whose links are served first. It rotates while there is a receive
  // from any rank, so that no sender is starved.
  int first_rank_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MATCHING_MESSAGE_MATCHER_H_
