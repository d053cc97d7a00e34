#ifndef TANDEM_C10D_ALGORITHMS_TOPOLOGY_H_
#define TANDEM_C10D_ALGORITHMS_TOPOLOGY_H_

#include <vector>

#include "absl/types/span.h"

namespace tandem::c10d::algorithms {

// Arranges a group's ranks in the tree that all its collectives follow. The
// tree fixes which ranks exchange messages, and the order of every reduction.
//
// The leaves are the ranks. Each level above joins nodes of the level below,
// and a collective passes through the levels in turn. At each, a rank works
// with its team: itself, and its counterpart in each other child of its node.
//
//   Flat(12)   level 1         [0 ... 11]        teams {0, 6} to {5, 11}
//              level 0   [0 ... 5]   [6 ... 11]  two teams of six
//
// A team divides the data that it has into shares, one for each member, who
// takes only that share to the next level. All nodes of a level must divide
// alike, so there are as many shares as the smallest node has children. A
// member beyond that number is a spare: it owns no share, and takes no part in
// the higher levels. The owner at its index modulo the number of owners, its
// proxy, acts for it there.
//
// Immutable, and so thread-safe.
class Topology {
 public:
  // The most ranks, or hosts, that exchange messages directly.
  static constexpr int kMaxTeamSize = 8;

  // One rank's team at one level.
  struct Team {
    int size() const { return static_cast<int>(members.size()); }
    bool is_spare(int member_index) const { return member_index >= owners; }
    int proxy_of(int member_index) const { return member_index % owners; }

    std::vector<int> members;  // Ranks, in the order of a reduction.
    int index = 0;             // Where the rank itself is in `members`.
    int owners = 0;            // How many of the first members own a share.
  };

  // Divides the ranks into blocks of up to kMaxTeamSize consecutive ranks, and
  // joins those in pairs. The number of blocks is a power of two, and their
  // sizes differ by at most one. A rank has at most log2(ranks) + 5 neighbours.
  static Topology Flat(int ranks);

  // Has one level, at which every rank is a neighbour of every other.
  static Topology AllPairs(int ranks);

  // Joins the ranks of each host, and then the hosts as Flat joins ranks.
  // `host_of` is indexed by rank, and numbers the hosts from 0 with no gaps.
  static Topology ByHost(absl::Span<const int> host_of);

  int ranks() const { return ranks_; }
  int levels() const { return static_cast<int>(levels_.size()); }

  // Returns the teams of `rank`, from level 0 up to the top or to the level at
  // which it is a spare.
  std::vector<Team> TeamsOf(int rank) const;

  // Returns the other members of all those teams.
  std::vector<int> NeighboursOf(int rank) const;

  // Returns whether ranks `a` and `b` are below the same child at `level`. At
  // level 0 that means that they are the same rank.
  bool ShareAChild(int level, int a, int b) const {
    return levels_[level].child_of[a] == levels_[level].child_of[b];
  }

  // Returns how many shares there are once every level has divided the data.
  // They are numbered so that what an owner has at any level is a range.
  int shares() const { return static_cast<int>(share_starts_.size()) - 1; }

  // Returns all ranks, ordered by the share that each owns at the top level,
  // itself or through its proxies.
  absl::Span<const int> ranks_by_share() const { return ranks_by_share_; }

  // Returns the position in ranks_by_share() at which `share` starts. `share`
  // may be shares(), for the end.
  int start_of_share(int share) const { return share_starts_[share]; }

 private:
  struct Level {
    // Indexed by rank: the node of the level below that contains it.
    std::vector<int> child_of;
    // Indexed by such a child: its parent, and its place among its siblings.
    std::vector<int> parent;
    std::vector<int> index;
    // Indexed by node: its children.
    std::vector<std::vector<int>> children;
    int owners = 0;
  };

  explicit Topology(int ranks) : ranks_(ranks) {}

  // Adds a level that joins each node of the top one under its `parent`.
  void AddLevel(std::vector<int> parent);

  // Joins the top level's `nodes` as Flat joins ranks, and numbers the shares.
  void Finish(int nodes);

  int ranks_;
  std::vector<Level> levels_;
  std::vector<int> ranks_by_share_;
  std::vector<int> share_starts_;
};

}  // namespace tandem::c10d::algorithms

#endif  // TANDEM_C10D_ALGORITHMS_TOPOLOGY_H_
