#include "tandem/c10d/algorithms/topology.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <utility>

namespace tandem::c10d::algorithms {

Topology Topology::Flat(int ranks) {
  Topology topology(ranks);
  topology.Finish(ranks);
  return topology;
}

Topology Topology::AllPairs(int ranks) {
  Topology topology(ranks);
  topology.AddLevel(std::vector<int>(ranks));
  topology.Finish(1);
  return topology;
}

Topology Topology::ByHost(absl::Span<const int> host_of) {
  Topology topology(static_cast<int>(host_of.size()));
  const int hosts = *std::ranges::max_element(host_of) + 1;
  if (hosts < topology.ranks_) {
    topology.AddLevel({host_of.begin(), host_of.end()});
  }
  topology.Finish(hosts);
  return topology;
}

void Topology::AddLevel(std::vector<int> parent) {
  Level level = {.child_of = std::vector<int>(ranks_)};
  for (int rank = 0; rank < ranks_; ++rank) {
    level.child_of[rank] =
        levels_.empty() ? rank
                        : levels_.back().parent[levels_.back().child_of[rank]];
  }
  level.children.resize(*std::ranges::max_element(parent) + 1);
  for (int child = 0; child < std::ssize(parent); ++child) {
    std::vector<int>& siblings = level.children[parent[child]];
    level.index.push_back(static_cast<int>(siblings.size()));
    siblings.push_back(child);
  }
  level.parent = std::move(parent);
  level.owners = ranks_;
  for (const std::vector<int>& siblings : level.children) {
    level.owners = std::min(level.owners, static_cast<int>(siblings.size()));
  }
  levels_.push_back(std::move(level));
}

void Topology::Finish(int nodes) {
  // The first of these levels makes the blocks, and each further one halves
  // their number. Even a group of one has a level.
  auto parents = static_cast<int>(std::bit_ceil(
      static_cast<unsigned>((nodes + kMaxTeamSize - 1) / kMaxTeamSize)));
  while (nodes > 1 || levels_.empty()) {
    std::vector<int> parent(nodes);
    for (int node = 0; node < nodes; ++node) {
      parent[node] = static_cast<int>(int64_t{node} * parents / nodes);
    }
    AddLevel(std::move(parent));
    nodes = std::exchange(parents, parents / 2);
  }

  // A share's number has a digit for each level, and level 0 is the highest.
  std::vector<int> share_of(ranks_);
  int shares = 1;
  for (const Level& level : levels_) {
    shares *= level.owners;
    for (int rank = 0; rank < ranks_; ++rank) {
      share_of[rank] = share_of[rank] * level.owners +
                       level.index[level.child_of[rank]] % level.owners;
    }
  }
  ranks_by_share_.resize(ranks_);
  std::iota(ranks_by_share_.begin(), ranks_by_share_.end(), 0);
  std::ranges::sort(ranks_by_share_, {},
                    [&](int rank) { return std::pair(share_of[rank], rank); });
  share_starts_.resize(shares + 1);
  for (const int share : share_of) ++share_starts_[share + 1];
  std::partial_sum(share_starts_.begin(), share_starts_.end(),
                   share_starts_.begin());
}

std::vector<Topology::Team> Topology::TeamsOf(int rank) const {
  std::vector<Team> teams;
  for (const Level& level : levels_) {
    const int child = level.child_of[rank];
    Team team = {.index = level.index[child], .owners = level.owners};
    for (int node : level.children[level.parent[child]]) {
      // The counterpart has this rank's index at each of the lower levels.
      for (auto below = std::ssize(teams) - 1; below >= 0; --below) {
        node = levels_[below].children[node][teams[below].index];
      }
      team.members.push_back(node);
    }
    teams.push_back(std::move(team));
    if (teams.back().is_spare(teams.back().index)) break;
  }
  return teams;
}

std::vector<int> Topology::NeighboursOf(int rank) const {
  std::vector<int> neighbours;
  for (const Team& team : TeamsOf(rank)) {
    for (const int member : team.members) {
      if (member != rank) neighbours.push_back(member);
    }
  }
  return neighbours;
}

}  // namespace tandem::c10d::algorithms
