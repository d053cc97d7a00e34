#include "tandem/c10d/store/journal/session_table.h"

#include <algorithm>

#include "tandem/core/status.h"

namespace tandem::c10d {

SessionTable::Outcome SessionTable::Session::outcome() const {
  if (waiter != nullptr && waiter->has_opened) {
    return {Outcome::Kind::kReplied, waiter->output()};
  }
  return {kind, bytes};
}

std::optional<SessionTable::Outcome> SessionTable::Find(
    const protocol::WriteTag& tag) const {
  const auto entry = sessions_.find(tag.session);
  if (entry == sessions_.end()) {
    if (tag.seen_position >= forgotten_position_) return std::nullopt;
    return Outcome();
  }
  const Session& session = entry->second;
  if (tag.sequence > session.write.sequence) return std::nullopt;
  // A lower number is a late copy, from a connection that the client has left.
  return tag.sequence == session.write.sequence ? session.outcome() : Outcome();
}

void SessionTable::Insert(const LastWrite& write) {
  // Until the session is back in the table, it counts as forgotten. That keeps
  // Find right if an allocation below throws.
  const uint64_t forgotten_before =
      std::exchange(forgotten_position_, position_);
  Erase(write.session);
  by_age_.emplace(write.position, write.session);
  sessions_[write.session].write = write;
  forgotten_position_ = forgotten_before;
  position_ = std::max(position_, write.position);

  while (sessions_.size() > kMaxSessions) {
    const auto [position, oldest] = *by_age_.begin();
    forgotten_position_ = std::max(forgotten_position_, position);
    by_age_.erase(by_age_.begin());
    Erase(oldest);
  }
}

void SessionTable::SetOutcome(uint64_t session, const Outcome& outcome) {
  const auto entry = sessions_.find(session);
  if (entry == sessions_.end()) return;
  Session updated = {entry->second.write, outcome.kind,
                     std::string(outcome.bytes)};
  if (outcome.kind == Outcome::Kind::kInBarrier) {
    updated.waiter = std::make_unique<BarrierWaiter>(keys_);
    keys_.AwaitBarrier(outcome.bytes, *updated.waiter);
  }
  if (updated.cost() > kSmallOutcomeBytes) {
    large_by_age_.emplace(updated.write.position, session);
    large_outcome_bytes_ += updated.cost();
  }
  outcome_bytes_ += updated.cost();
  entry->second = std::move(updated);

  while (large_outcome_bytes_ > kMaxLargeOutcomeBytes &&
         large_by_age_.size() > 1) {
    ForgetOutcome(sessions_.at(large_by_age_.begin()->second));
  }
}

absl::Status SessionTable::ForEach(
    absl::FunctionRef<absl::Status(const LastWrite&, const Outcome&)> visit)
    const {
  for (const auto& [position, id] : by_age_) {
    const auto entry = sessions_.find(id);
    if (entry == sessions_.end()) continue;
    TANDEM_RETURN_IF_ERROR(visit(entry->second.write, entry->second.outcome()));
  }
  return absl::OkStatus();
}

void SessionTable::ForgetOutcome(Session& session) {
  outcome_bytes_ -= session.cost();
  if (session.cost() > kSmallOutcomeBytes) {
    large_by_age_.erase({session.write.position, session.write.session});
    large_outcome_bytes_ -= session.cost();
  }
  session.kind = Outcome::Kind::kForgotten;
  std::string().swap(session.bytes);
  session.waiter.reset();
}

void SessionTable::Erase(uint64_t id) {
  const auto entry = sessions_.find(id);
  if (entry == sessions_.end()) return;
  ForgetOutcome(entry->second);
  by_age_.erase({entry->second.write.position, id});
  sessions_.erase(entry);
}

}  // namespace tandem::c10d
