#include "tandem/tools/simulate/simulated_group.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tandem/c10d/net/backend/executor.h"
#include "tandem/c10d/net/failure/failure_protocol.h"
#include "tandem/core/status.h"

namespace tandem::simulate {

struct SimulatedGroup::Rank {
  c10d::net::Executor executor;
  c10d::net::FailureProtocol protocol;
  std::optional<absl::Status>
      result;  // Of its collective, once that has ended.
  bool is_dead = false;
};

SimulatedGroup::SimulatedGroup(c10d::algorithms::Topology topology,
                               std::optional<uint32_t> seed)
    : topology_(
          std::make_shared<c10d::algorithms::Topology>(std::move(topology))),
      flat_(c10d::algorithms::Topology::Flat(topology_->ranks())),
      members_(topology_->ranks()),
      network_(topology_->ranks()) {
  if (seed) random_.emplace(*seed);
  for (int rank = 0; rank < topology_->ranks(); ++rank) {
    members_[rank] = {.rank = rank, .host = "the simulator"};
    const auto send = [this, rank](int peer, std::string_view bytes) {
      if (bytes.empty()) return;
      control_messages_.push_back({rank, peer, std::string(bytes)});
    };
    ranks_.emplace_back(new Rank{{network_.transport(rank), topology_, rank},
                                 {members_, rank, send}});
    for (const int peer : flat_.NeighboursOf(rank)) {
      ranks_.back()->protocol.AddLink(peer);
    }
  }
}

SimulatedGroup::~SimulatedGroup() = default;

SimulatedGroup::Outcome SimulatedGroup::Run(
    absl::Span<const c10d::Operation> operations, std::optional<Kill> kill) {
  network_.ResetCosts();
  std::vector<int> woken(ranks_.size());
  std::iota(woken.begin(), woken.end(), 0);
  for (const int rank : woken) {
    ranks_[rank]->result.reset();
    ranks_[rank]->executor.Begin(operations[rank]);
  }

  Outcome outcome;
  while (true) {
    if (kill && kill->after_rounds == outcome.rounds) {
      for (const int rank : Terminate(kill->rank)) woken.push_back(rank);
    }
    std::ranges::sort(woken);
    woken.erase(std::unique(woken.begin(), woken.end()), woken.end());
    for (const int rank : woken) Advance(rank);
    if (network_.is_idle() && control_messages_.empty()) break;

    ++outcome.rounds;
    woken = network_.DeliverRound(random_ ? &*random_ : nullptr);
    for (const auto& [from, to, bytes] : std::exchange(control_messages_, {})) {
      if (ranks_[to]->is_dead) continue;
      ranks_[to]->protocol.OnBytes(from, bytes);
      woken.push_back(to);
    }
  }
  for (const auto& rank : ranks_) {
    outcome.statuses.push_back(
        rank->result.value_or(absl::InternalError("it has hung")));
  }
  return outcome;
}

void SimulatedGroup::Advance(int rank) {
  Rank& self = *ranks_[rank];
  if (self.result) return;
  absl::StatusOr<c10d::Progress> progress = c10d::Progress::kMoved;
  while (progress.ok() && *progress == c10d::Progress::kMoved) {
    progress = self.executor.Advance();
  }
  if (progress.ok() && *progress == c10d::Progress::kDone) {
    self.result = absl::OkStatus();
    return;
  }
  absl::Status error = progress.ok() ? CheckPeers(rank) : progress.status();
  if (error.ok()) return;
  self.protocol.ReportFailure(error);
  network_.transport(rank).Abort();
  self.result = std::move(error);
}

absl::Status SimulatedGroup::CheckPeers(int rank) {
  const Rank& self = *ranks_[rank];
  TANDEM_RETURN_IF_ERROR(self.protocol.failure());
  const std::optional<int> dead = self.protocol.first_death();
  if (!dead) return absl::OkStatus();
  const bool needs_it =
      !self.executor.has_agreed() ||
      std::ranges::any_of(self.executor.PendingMessages(),
                          [&](const c10d::net::Message* message) {
                            return message->peer == *dead;
                          });
  return needs_it ? members_[*dead].Died() : absl::OkStatus();
}

std::vector<int> SimulatedGroup::Terminate(int rank) {
  ranks_[rank]->is_dead = true;
  ranks_[rank]->result = absl::AbortedError("it was killed");
  network_.transport(rank).Abort();
  std::vector<int> neighbours = flat_.NeighboursOf(rank);
  for (const int peer : neighbours) ranks_[peer]->protocol.OnHangUp(rank);
  return neighbours;
}

}  // namespace tandem::simulate
