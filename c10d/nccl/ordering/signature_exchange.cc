#include "tandem/c10d/nccl/ordering/signature_exchange.h"

#include <algorithm>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::c10d::nccl {
namespace {

using Team = algorithms::Topology::Team;

// Adds the ranks that `other` sums up to `summary`. The counts of an uneven
// all-to-all differ, and are checked by their sum instead.
void Merge(Note other, Note& summary) {
  if (!other.signature.is_shared()) {
    other.signature.count = summary.signature.count;
  }
  if (other.has_mismatch != 0 || other.signature != summary.signature) {
    summary.has_mismatch = 1;
  }
  summary.digest_sum += other.digest_sum;
}

// Returns whether `result`, which sums up all ranks, shows that they agree.
bool Agrees(const Note& result) {
  return result.has_mismatch == 0 && result.digest_sum == 0;
}

}  // namespace

SignatureExchange::SignatureExchange(const algorithms::Topology& topology,
                                     int rank, Sender send)
    : ranks_(topology.ranks()), rank_(rank), send_(std::move(send)) {
  for (const Team& team : topology.TeamsOf(rank)) {
    levels_.push_back({team, std::vector<std::deque<Note>>(team.size())});
    if (topology.levels() > 1 && !parent_ && team.index != 0) {
      parent_ = team.members[0];
    }
  }
}

void SignatureExchange::Begin(const Signature& signature) {
  if (has_stopped_) return;
  begun_.push_back(signature);
  Enter(0, {.signature = signature,
            .digest_sum = signature.is_shared() ? 0 : signature.count});
  Advance();
}

bool SignatureExchange::Receive(int sender, const Note& note) {
  if (note.topic == Note::Topic::kSignature) {
    if (note.rank >= ranks_) return false;
    Gather(note.rank, note.signature);
    return true;
  }
  if (note.level >= levels_.size() || sender == rank_) return false;
  Level& level = levels_[note.level];
  const Team& team = level.team;
  const auto index =
      std::ranges::find(team.members, sender) - team.members.begin();
  if (index == team.size()) return false;
  if (note.topic == Note::Topic::kSummary) {
    level.summaries[index].push_back(note);
    Advance();
    return true;
  }
  if (note.topic != Note::Topic::kResult || !team.is_spare(team.index) ||
      index != team.proxy_of(team.index)) {
    return false;
  }
  if (has_stopped_) return true;
  // A result includes this rank's signature, so it cannot come before that.
  if (begun_.empty()) return false;
  Conclude(note);
  return true;
}

bool SignatureExchange::is_spare() const {
  const Team& team = levels_.back().team;
  return team.is_spare(team.index);
}

void SignatureExchange::Enter(int level, Note summary) {
  summary.level = static_cast<uint8_t>(level);
  const Team& team = levels_[level].team;
  for (const int member : team.members) {
    if (member != rank_) send_(member, summary);
  }
  levels_[level].summaries[team.index].push_back(summary);
}

void SignatureExchange::Advance() {
  for (int i = 0; i < std::ssize(levels_); ++i) {
    Level& level = levels_[i];
    while (!has_stopped_ &&
           std::ranges::none_of(level.summaries, &std::deque<Note>::empty)) {
      const Note summary = MergeOldest(level);
      if (i + 1 < std::ssize(levels_)) {
        Enter(i + 1, summary);
      } else if (!is_spare()) {
        Conclude(summary);
      }
    }
  }
}

Note SignatureExchange::MergeOldest(Level& level) {
  const Team& team = level.team;
  Note summary = level.summaries[team.index].front();
  for (int index = 0; index < team.size(); ++index) {
    if (index != team.index) Merge(level.summaries[index].front(), summary);
  }
  // If the team is the whole group, these are all the ranks' own signatures.
  const bool gathers = team.size() == ranks_ && !Agrees(summary);
  for (int index = 0; index < team.size(); ++index) {
    std::deque<Note>& queue = level.summaries[index];
    if (gathers) Gather(team.members[index], queue.front().signature);
    queue.pop_front();
  }
  return summary;
}

void SignatureExchange::Conclude(Note result) {
  result.topic = Note::Topic::kResult;
  for (int i = 0; i < std::ssize(levels_); ++i) {
    const Team& team = levels_[i].team;
    result.level = static_cast<uint8_t>(i);
    for (int spare = team.owners; spare < team.size(); ++spare) {
      if (team.proxy_of(spare) == team.index) {
        send_(team.members[spare], result);
      }
    }
  }
  if (Agrees(result)) {
    ++agreed_;
    begun_.pop_front();
    return;
  }
  has_stopped_ = true;
  Gather(rank_, begun_.front());
}

void SignatureExchange::Gather(int rank, const Signature& signature) {
  if (parent_) {
    send_(*parent_, {.signature = signature,
                     .rank = rank,
                     .topic = Note::Topic::kSignature});
    return;
  }
  if (!gathered_.emplace(rank, signature).second ||
      std::ssize(gathered_) < ranks_) {
    return;
  }
  std::vector<Signature> by_rank;
  by_rank.reserve(ranks_);
  for (const auto& entry : gathered_) by_rank.push_back(entry.second);
  disagreement_ = CheckAgreement(by_rank);
  disagreement_.Update(
      DataLoss("a rank reported a disagreement, and there is none"));
}

}  // namespace tandem::c10d::nccl
