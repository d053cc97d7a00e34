#include "tandem/c10d/algorithms/shares.h"

#include <functional>
#include <optional>
#include <vector>

#include "tandem/c10d/algorithms/chunks.h"

namespace tandem::c10d::algorithms {
namespace {

using Team = Topology::Team;

// What flows within a team in one stage: the rows of the table in shares.h.
enum class Flow {
  kToReduce,
  kFromRoot,
  kFromSpares,
  kToAll,
  kToRoot,
  kToSpares,
};

Flow FlowUp(OpKind kind) {
  if (Reduces(kind)) return Flow::kToReduce;
  return kind == OpKind::kBroadcast || kind == OpKind::kScatter
             ? Flow::kFromRoot
             : Flow::kFromSpares;
}

Flow FlowDown(OpKind kind) {
  if (kind == OpKind::kReduce || kind == OpKind::kGather) return Flow::kToRoot;
  return kind == OpKind::kReduceScatter || kind == OpKind::kScatter
             ? Flow::kToSpares
             : Flow::kToAll;
}

// Plans one collective. With L levels, a chunk passes through 2 L stages that
// post messages, up the levels and down again, and a last one that only waits.
// Each stage first waits for what the one before receives.
//
// Chunk c is in stage s at tick c + s, and the plan goes tick by tick and stage
// by stage. The two ends of a message are thus posted at the same point on both
// ranks, which keeps each link's messages in order, and every wait is for a
// message of an earlier tick, which rules out a deadlock.
class Pipeline {
 public:
  Pipeline(const Operation& operation, const Topology& topology,
           absl::Span<const Team> teams, size_t share_bytes,
           PlanBuilder& builder)
      : operation_(operation),
        topology_(topology),
        teams_(teams),
        builder_(builder),
        chunks_(operation, topology, share_bytes),
        element_bytes_(SizeOf(operation.signature.dtype())),
        partial_bytes_(kernels::SizeOfPartial(operation.signature.dtype(),
                                              operation.signature.op(),
                                              builder.plan().has_wide_sums)),
        in_flight_(2 * topology.levels() + 1) {
    ranges_.push_back({0, topology.shares()});
    for (const Team& team : teams) {
      ranges_.push_back(ranges_.back().Part(team.index, team.owners));
    }
  }

  void AddAllSteps() {
    const size_t stages = in_flight_.size();
    for (size_t tick = 0; tick + 1 < chunks_.count() + stages; ++tick) {
      for (size_t stage = 0; stage < stages && stage <= tick; ++stage) {
        if (tick - stage < chunks_.count()) {
          AddStage(static_cast<int>(stage), tick - stage);
        }
      }
    }
  }

 private:
  // A chunk on its way through the stages. It has a scratch buffer to itself.
  struct Chunk {
    size_t number = 0;
    std::vector<size_t> starts;  // See Chunks::StartsOfShares.
    PlanBuilder::Pending receives;
    PlanBuilder::Pending sends;
    // The team's operands for the reduction that is due, by member.
    std::vector<Region> operands;
    // Room for this rank's share of level 0, as partial results and as
    // elements. `share_start` is that share's position in the chunk.
    Region partials;
    size_t share_start = 0;
    std::optional<Region> elements;
  };

  bool is_root() const { return operation_.rank == operation_.signature.root; }

  void AddStage(int stage, size_t number) {
    const auto slot = static_cast<int>(number % in_flight_.size());
    Chunk& chunk = in_flight_[slot];
    if (stage == 0) {
      builder_.StartScratch(slot);
      chunk = {.number = number, .starts = chunks_.StartsOfShares(number)};
    }
    builder_.SelectScratch(slot);
    builder_.Await(chunk.receives);
    if (!chunk.operands.empty()) AddReduction(stage - 1, chunk);

    const int levels = topology_.levels();
    if (stage == 2 * levels) {
      CopyOwnPart(chunk);
      return builder_.Await(chunk.sends);
    }
    const int level = stage < levels ? stage : 2 * levels - 1 - stage;
    if (level >= std::ssize(teams_)) return;
    const OpKind kind = operation_.kind();
    AddMessages(stage < levels ? FlowUp(kind) : FlowDown(kind), level, chunk);
  }

  // Posts this rank's sends and receives of one stage.
  void AddMessages(Flow flow, int level, Chunk& chunk) {
    const Team& team = teams_[level];
    std::vector<Region> regions;
    for (int i = 1; i < team.size(); ++i) {
      // Starting after this rank spreads the first messages over all members.
      const int to = (team.index + i) % team.size();
      regions.clear();
      for (const Piece& piece : Flowing(flow, level, team.index, to, chunk)) {
        regions.push_back(flow == Flow::kToReduce
                              ? OwnOperand(level, piece, chunk)
                              : Home(piece, chunk));
      }
      builder_.Send(team.members[to], regions, chunk.sends);
    }
    if (flow == Flow::kToReduce) {
      if (!team.is_spare(team.index)) ReceiveOperands(level, chunk);
      return;
    }
    for (int from = 0; from < team.size(); ++from) {
      if (from == team.index) continue;
      regions.clear();
      for (const Piece& piece : Flowing(flow, level, from, team.index, chunk)) {
        regions.push_back(Home(piece, chunk));
      }
      builder_.Receive(team.members[from], regions, chunk.receives);
    }
  }

  // Returns the pieces that member `from` of the team sends to member `to`. No
  // member is sent what it has already.
  std::vector<Piece> Flowing(Flow flow, int level, int from, int to,
                             const Chunk& chunk) const {
    const Team& team = teams_[level];
    const auto is_below = [&](int member, int rank) {
      return rank >= 0 &&
             topology_.ShareAChild(level, team.members[member], rank);
    };
    const auto has_root = [&](int member) {
      return is_below(member, operation_.signature.root);
    };
    // Returns the pieces of the share of `owner` for which `keep` returns true.
    const auto filter_share = [&](int owner, auto keep) {
      if (team.is_spare(owner)) return std::vector<Piece>();
      std::vector<Piece> pieces = ShareOf(level, owner, chunk);
      std::erase_if(pieces, [&](const Piece& piece) { return !keep(piece); });
      return pieces;
    };
    // These test whether a piece is in the part of a rank that is below
    // `member`.
    const auto parts_of = [&](int member) {
      return [&, member](const Piece& piece) {
        return is_below(member, piece.rank);
      };
    };
    const auto all_but_parts_of = [&](int member) {
      return std::not_fn(parts_of(member));
    };
    const bool starts_at_root = FlowUp(operation_.kind()) == Flow::kFromRoot;
    switch (flow) {
      case Flow::kToReduce:
        if (team.is_spare(to)) break;
        return ShareOf(level, to, chunk);
      case Flow::kFromRoot:
        if (!has_root(from)) break;
        return filter_share(to, all_but_parts_of(from));
      case Flow::kFromSpares:
        if (!team.is_spare(from) || team.proxy_of(from) != to) break;
        return filter_share(to, parts_of(from));
      case Flow::kToAll:
        if (starts_at_root && has_root(to)) break;
        return filter_share(from, all_but_parts_of(to));
      case Flow::kToRoot:
        if (!has_root(to)) break;
        return filter_share(from, all_but_parts_of(to));
      case Flow::kToSpares:
        if (!team.is_spare(to) || team.proxy_of(to) != from) break;
        if (starts_at_root && has_root(to)) break;
        return filter_share(from, parts_of(to));
    }
    return {};
  }

  // Returns the pieces that member `owner` of the team takes to the next level.
  std::vector<Piece> ShareOf(int level, int owner, const Chunk& chunk) const {
    return chunks_.PiecesOf(chunk.number, chunk.starts,
                            ranges_[level].Part(owner, teams_[level].owners));
  }

  // Posts the receives of the other members' operands for this rank's share.
  void ReceiveOperands(int level, Chunk& chunk) {
    const Team& team = teams_[level];
    const std::vector<Piece> pieces = ShareOf(level, team.index, chunk);
    if (pieces.empty()) return;
    const size_t start = pieces.front().in_chunk;
    const size_t count = pieces.back().in_chunk + pieces.back().count - start;
    const size_t unit = level == 0 ? element_bytes_ : partial_bytes_;
    if (level == 0 && topology_.levels() > 1) {
      chunk.partials = builder_.NewScratch(count * partial_bytes_);
      chunk.share_start = start;
    }
    chunk.operands.resize(team.size());
    std::vector<Region> regions;
    for (int from = 0; from < team.size(); ++from) {
      if (from == team.index) continue;
      chunk.operands[from] = builder_.NewScratch(count * unit);
      regions.clear();
      for (const Piece& piece : pieces) {
        regions.push_back(chunk.operands[from].Part(
            (piece.in_chunk - start) * unit, piece.count * unit));
      }
      builder_.Receive(team.members[from], regions, chunk.receives);
    }
  }

  // Reduces what ReceiveOperands has received at `level`.
  void AddReduction(int level, Chunk& chunk) {
    const Team& team = teams_[level];
    const bool is_top = level + 1 == topology_.levels();
    const size_t unit = level == 0 ? element_bytes_ : partial_bytes_;
    std::vector<Region> operands(team.size());
    size_t start = 0;
    for (const Piece& piece : ShareOf(level, team.index, chunk)) {
      for (int member = 0; member < team.size(); ++member) {
        operands[member] =
            chunk.operands[member].Part(start * unit, piece.count * unit);
      }
      operands[team.index] = OwnOperand(level, piece, chunk);
      builder_.Reduce(
          operands,
          is_top ? Home(piece, chunk) : OwnOperand(level + 1, piece, chunk),
          {.takes_partials = level > 0, .gives_partial = !is_top});
      start += piece.count;
    }
    chunk.operands.clear();
  }

  // Returns what this rank brings to the reduction of `piece` at `level`.
  Region OwnOperand(int level, const Piece& piece, const Chunk& chunk) const {
    if (level == 0) return InBuffer(Region::kInput, piece.in_tensor, piece);
    return chunk.partials.Part(
        (piece.in_chunk - chunk.share_start) * partial_bytes_,
        piece.count * partial_bytes_);
  }

  // Returns where this rank keeps the final value of `piece`: in the caller's
  // tensors if it has a place there, and otherwise in scratch memory.
  Region Home(const Piece& piece, Chunk& chunk) {
    const OpKind kind = operation_.kind();
    const bool is_own_part = piece.rank == operation_.rank;
    if (FlowUp(kind) == Flow::kFromRoot && is_root()) {
      return InBuffer(Region::kInput, piece.in_tensor, piece);
    }
    if (is_own_part) {
      const bool gathers = FlowUp(kind) == Flow::kFromSpares;
      return InBuffer(gathers ? Region::kInput : Region::kOutput, piece.in_part,
                      piece);
    }
    if (FlowDown(kind) == Flow::kToAll ||
        (FlowDown(kind) == Flow::kToRoot && is_root())) {
      return InBuffer(Region::kOutput, piece.in_tensor, piece);
    }
    // Such a rank handles nothing outside its share of level 0.
    if (!chunk.elements) {
      const std::vector<Piece> share = ShareOf(0, teams_[0].index, chunk);
      chunk.share_start = share.front().in_chunk;
      chunk.elements = builder_.NewScratch(
          (share.back().in_chunk + share.back().count - chunk.share_start) *
          element_bytes_);
    }
    return chunk.elements->Part(
        (piece.in_chunk - chunk.share_start) * element_bytes_,
        piece.count * element_bytes_);
  }

  // Copies this rank's own part between its input and its output, if it has
  // both and the collective does not reduce.
  void CopyOwnPart(const Chunk& chunk) {
    const OpKind kind = operation_.kind();
    const bool is_rooted = kind == OpKind::kGather || kind == OpKind::kScatter;
    if (kind != OpKind::kAllGather && !(is_rooted && is_root())) return;
    const Piece own = chunks_.PieceOfPart(chunk.number, operation_.rank);
    const bool gathers = kind != OpKind::kScatter;
    builder_.Copy(
        InBuffer(Region::kInput, gathers ? own.in_part : own.in_tensor, own),
        InBuffer(Region::kOutput, gathers ? own.in_tensor : own.in_part, own));
  }

  // Returns the region of `piece` in `buffer`, where it starts at `element`.
  Region InBuffer(int buffer, size_t element, const Piece& piece) const {
    return {buffer, element * element_bytes_, piece.count * element_bytes_};
  }

  const Operation& operation_;
  const Topology& topology_;
  const absl::Span<const Team> teams_;
  PlanBuilder& builder_;
  const Chunks chunks_;
  const size_t element_bytes_;
  const size_t partial_bytes_;
  // Indexed by level: the shares that this rank's team there divides.
  std::vector<ShareRange> ranges_;
  // Indexed by a chunk's number modulo the number of stages.
  std::vector<Chunk> in_flight_;
};

}  // namespace

void AddShares(const Operation& operation, const Topology& topology,
               absl::Span<const Topology::Team> teams, size_t share_bytes,
               PlanBuilder& builder) {
  Pipeline(operation, topology, teams, share_bytes, builder).AddAllSteps();
}

}  // namespace tandem::c10d::algorithms
