#include "tandem/c10d/matching/match_queues.h"

namespace tandem::c10d {
namespace {

// The most list nodes that UnmatchedReceives keeps for reuse, about 48 KiB.
constexpr size_t kMaxSpareNodes = 1024;

}  // namespace

void UnmatchedReceives::Enqueue(PendingTransfer receive) {
  if (spare_nodes_.empty()) spare_nodes_.emplace_back();
  spare_nodes_.front() = {receive, next_number_++};
  std::list<Entry>& queue =
      queues_[{receive.transfer->peer, receive.transfer->tag}];
  queue.splice(queue.end(), spare_nodes_, spare_nodes_.begin());
}

PendingTransfer UnmatchedReceives::Dequeue(int sender, int tag) {
  auto queue = queues_.find(PeerAndTag(sender, tag));
  const auto from_any = queues_.find(PeerAndTag(kAnyRank, tag));
  if (from_any != queues_.end() &&
      (queue == queues_.end() ||
       from_any->second.front().number < queue->second.front().number)) {
    queue = from_any;
  }
  if (queue == queues_.end()) return {};
  std::list<Entry>& entries = queue->second;
  const PendingTransfer receive = entries.front().receive;
  spare_nodes_.splice(spare_nodes_.begin(), entries, entries.begin());
  if (spare_nodes_.size() > kMaxSpareNodes) spare_nodes_.pop_back();
  if (entries.empty()) queues_.erase(queue);
  return receive;
}

void UnexpectedMessages::Add(UnexpectedMessage message) {
  Messages& with_tag = by_tag_[message.tag];
  const auto added = with_tag.insert(with_tag.end(), std::move(message));
  by_sender_[{added->sender, added->tag}].push_back(added);
}

std::optional<UnexpectedMessage> UnexpectedMessages::Take(int peer, int tag) {
  const auto with_tag = by_tag_.find(tag);
  if (with_tag == by_tag_.end()) return std::nullopt;
  // The oldest message with this tag is also its sender's oldest with it.
  const int sender = peer == kAnyRank ? with_tag->second.front().sender : peer;
  const auto from_sender = by_sender_.find(PeerAndTag(sender, tag));
  if (from_sender == by_sender_.end()) return std::nullopt;

  const Messages::iterator oldest = from_sender->second.front();
  UnexpectedMessage message = std::move(*oldest);
  from_sender->second.pop_front();
  if (from_sender->second.empty()) by_sender_.erase(from_sender);
  with_tag->second.erase(oldest);
  if (with_tag->second.empty()) by_tag_.erase(with_tag);
  return message;
}

}  // namespace tandem::c10d
