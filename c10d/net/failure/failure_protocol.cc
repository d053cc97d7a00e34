#include "tandem/c10d/net/failure/failure_protocol.h"

#include <algorithm>
#include <cstring>

#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// The bytes of a message's topic and length.
constexpr size_t kHeadBytes = 3;

// A rank floods only this many deaths. A job whose ranks all exit without
// closing would otherwise send N messages on every link.
constexpr size_t kMaxFloodedDeaths = 16;

template <typename T>
std::string ToBytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string ToBytes(const std::optional<Signature>& signature) {
  return signature ? ToBytes(*signature) : "";
}

// Moves a T from the front of `bytes` into `value`, if there is a whole one.
template <typename T>
bool TakeValue(std::string_view& bytes, T& value) {
  if (bytes.size() < sizeof(value)) return false;
  bytes.copy(reinterpret_cast<char*>(&value), sizeof(value));
  bytes.remove_prefix(sizeof(value));
  return true;
}

// Parses all of `bytes` as a signature or as none. Returns whether it could.
bool ParseSignature(std::string_view bytes, std::optional<Signature>& result) {
  if (bytes.empty()) return true;
  Signature signature;
  if (!TakeValue(bytes, signature) || !bytes.empty() ||
      !IsValid(signature.dtype())) {
    return false;
  }
  result = signature;
  return true;
}

// Returns how many collectives a rank has issued, if `last` is the latest.
uint64_t CountIssued(const std::optional<Signature>& last) {
  return last ? last->sequence + 1 : 0;
}

}  // namespace

// Each comment gives the content of the message.
enum class FailureProtocol::Topic : uint8_t {
  kFailure,   // An encoded Status.
  kClose,     // Nothing.
  kNote,      // The user's bytes.
  kDeath,     // A rank, as int32.
  kQuestion,  // A number of collectives, as uint64.
  kAnswer,    // The Signature of the sender's last collective, if any.
  kSilence,   // A rank, as int32.
  kLag,       // A rank, as int32, and then its kAnswer.
};

std::string FailureProtocol::Encode(Topic topic, std::string_view bytes) {
  return ToBytes(topic) + ToBytes(static_cast<uint16_t>(bytes.size())) +
         std::string(bytes);
}

bool FailureProtocol::AddLink(int peer) {
  if (!links_.try_emplace(peer).second) return false;
  send_(peer, flooded_);
  return true;
}

bool FailureProtocol::OnBytes(int peer, std::string_view bytes) {
  AddLink(peer);
  // Handle adds no link, so this reference stays valid.
  std::string& unread = links_[peer].unread.append(bytes);
  std::string_view rest = unread;
  while (rest.size() >= kHeadBytes) {
    uint16_t length = 0;
    std::memcpy(&length, &rest[1], sizeof(length));
    if (length <= kMaxMessageBytes && rest.size() < kHeadBytes + length) break;
    if (length > kMaxMessageBytes || !Handle(peer, static_cast<Topic>(rest[0]),
                                             rest.substr(kHeadBytes, length))) {
      links_[peer].is_open = false;
      LearnOfFailure(Blame(
          DataLoss("%s sent a damaged message", members_[peer].Describe()),
          {peer}));
      return false;
    }
    rest.remove_prefix(kHeadBytes + length);
  }
  unread.erase(0, unread.size() - rest.size());
  return true;
}

bool FailureProtocol::Handle(int peer, Topic topic, std::string_view bytes) {
  Link& link = links_[peer];
  int32_t rank = 0;
  const auto take_rank = [&] {
    return TakeValue(bytes, rank) && rank >= 0 && rank < std::ssize(members_);
  };
  switch (topic) {
    case Topic::kFailure: {
      const absl::Status cause = DecodeStatus(bytes);
      if (!cause.ok()) LearnOfFailure(cause);
      return !cause.ok();
    }
    case Topic::kClose:
      link.has_closed = true;
      return true;
    case Topic::kNote:
      notes_.push_back({peer, std::string(bytes)});
      return true;
    case Topic::kDeath:
      if (!take_rank()) return false;
      LearnOfDeath(rank);
      return true;
    case Topic::kQuestion: {
      uint64_t collectives = 0;
      if (!TakeValue(bytes, collectives)) return false;
      send_(peer, Encode(Topic::kAnswer, ToBytes(last_)));
      LearnOfQuestion(collectives);
      return true;
    }
    case Topic::kAnswer:
      link.has_answered = true;
      return ParseSignature(bytes, link.last_seen);
    case Topic::kSilence:
      if (!take_rank()) return false;
      LearnOfSilence(rank);
      return true;
    case Topic::kLag: {
      std::optional<Signature> last_seen;
      if (!take_rank() || !ParseSignature(bytes, last_seen)) return false;
      LearnOfLag(rank, last_seen);
      return true;
    }
  }
  return false;
}

void FailureProtocol::OnHangUp(int peer) {
  Link& link = links_[peer];
  link.is_open = false;
  if (!link.has_closed) LearnOfDeath(peer);
}

void FailureProtocol::OnRefusal(int peer) { links_[peer].is_open = false; }

void FailureProtocol::OnUnreachable(int peer, std::string_view reason) {
  Link& link = links_[peer];
  link.is_open = false;
  if (link.has_closed) return;
  // It is the kernel that answers for a rank, so its whole host is lost.
  const Member& lost = members_[peer];
  std::vector<int> ranks;
  for (const Member& member : members_) {
    if (member.rank == peer ||
        (member.IsLocalTo(lost) && !lost.IsLocalTo(members_[rank_]))) {
      ranks.push_back(member.rank);
    }
  }
  LearnOfFailure(
      Blame(Unavailable("the host %s, which runs %s, is down or cut off from "
                        "rank %d: %s",
                        lost.host, DescribeRanks(ranks), rank_, reason),
            ranks));
}

void FailureProtocol::OnOwnError(const absl::Status& error) {
  LearnOfFailure(error);
}

void FailureProtocol::AssumeClosed(int peer) {
  if (HasDied(peer)) return;
  Link& link = links_[peer];
  link.has_closed = link.is_close_assumed = true;
}

void FailureProtocol::ReportFailure(const absl::Status& cause) {
  if (std::exchange(has_flooded_failure_, true)) return;
  Flood(Encode(Topic::kFailure, EncodeStatus(cause, kMaxMessageBytes)));
}

void FailureProtocol::ReportClose() { Flood(Encode(Topic::kClose)); }

void FailureProtocol::SendNote(int peer, std::string_view bytes) {
  AddLink(peer);
  if (links_[peer].is_open) send_(peer, Encode(Topic::kNote, bytes));
}

void FailureProtocol::Ask(const Operation& operation) {
  LearnOfQuestion(
      IsCollective(operation.kind()) ? operation.signature.sequence + 1 : 0);
}

void FailureProtocol::ReportSilentLinks() {
  for (const auto& [peer, link] : links_) {
    if (link.is_silent()) LearnOfSilence(peer);
  }
}

bool FailureProtocol::HaveAllAnswered() const {
  return links_.size() + 1 == members_.size() &&
         std::ranges::none_of(links_, [](const auto& entry) {
           return entry.second.is_silent();
         });
}

absl::Status FailureProtocol::BlameStragglers(
    const Operation& operation,
    const std::optional<Signature>& last_seen) const {
  std::vector<absl::Status> silent;
  std::vector<absl::Status> behind;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    if (rank == rank_) continue;
    // What this rank has seen for itself counts for more than others' reports.
    const auto link = links_.find(rank);
    const bool is_linked = link != links_.end();
    if (is_linked ? link->second.is_silent() : silent_.contains(rank)) {
      silent.push_back(
          members_[rank].Absent("is stopped or cut off", last_seen));
    } else if (is_linked ? link->second.has_answered : behind_.contains(rank)) {
      const std::optional<Signature>& seen =
          is_linked ? link->second.last_seen : behind_.at(rank);
      if (CountIssued(seen) <= operation.signature.sequence) {
        behind.push_back(members_[rank].Absent("did not arrive", seen));
      }
    }
  }
  if (!silent.empty()) return JoinFaults(silent);
  if (!IsCollective(operation.kind())) {
    return operation.BlameAwaitedPeers(members_);
  }
  if (!behind.empty()) return JoinFaults(behind);
  return DeadlineExceeded(
      "every rank has issued it and answers, but a stream or the network does "
      "not move");
}

bool FailureProtocol::HasClosed(int peer) const {
  const auto link = links_.find(peer);
  return link != links_.end() && link->second.has_closed;
}

bool FailureProtocol::HasLeft(int peer) const {
  const auto link = links_.find(peer);
  return HasDied(peer) || (link != links_.end() &&
                           (link->second.has_closed || !link->second.is_open));
}

absl::Status FailureProtocol::ExplainLeaving(int peer) const {
  TANDEM_RETURN_IF_ERROR(failure_);
  const Member& member = members_[peer];
  if (HasDied(peer)) return member.Died();
  if (!HasClosed(peer)) return absl::OkStatus();
  // All who could have seen it die may have closed before.
  return links_.at(peer).is_close_assumed
             ? Blame(Unavailable("%s has closed the group, or died unobserved",
                                 member.Describe()),
                     {peer})
             : member.ClosedTooSoon();
}

void FailureProtocol::Flood(const std::string& message) {
  flooded_ += message;
  for (const auto& [peer, link] : links_) {
    if (link.is_open) send_(peer, message);
  }
}

void FailureProtocol::LearnOfFailure(const absl::Status& cause) {
  failure_.Update(cause);
  ReportFailure(cause);
}

void FailureProtocol::LearnOfDeath(int rank) {
  if (rank == rank_ || !dead_.insert(rank).second) return;
  if (!first_death_) first_death_ = rank;
  if (dead_.size() <= kMaxFloodedDeaths) {
    Flood(Encode(Topic::kDeath, ToBytes(int32_t{rank})));
  }
}

void FailureProtocol::LearnOfQuestion(uint64_t collectives) {
  if (asked_for_ && collectives <= *asked_for_) return;
  asked_for_ = collectives;
  Flood(Encode(Topic::kQuestion, ToBytes(collectives)));
  if (CountIssued(last_) < collectives) LearnOfLag(rank_, last_);
}

void FailureProtocol::LearnOfSilence(int rank) {
  if (silent_.insert(rank).second) {
    Flood(Encode(Topic::kSilence, ToBytes(int32_t{rank})));
  }
}

void FailureProtocol::LearnOfLag(int rank,
                                 const std::optional<Signature>& last_seen) {
  if (behind_.emplace(rank, last_seen).second) {
    Flood(Encode(Topic::kLag, ToBytes(int32_t{rank}) + ToBytes(last_seen)));
  }
}

}  // namespace tandem::c10d::net
