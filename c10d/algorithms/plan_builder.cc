#include "tandem/c10d/algorithms/plan_builder.h"

#include <algorithm>
#include <optional>

#include "tandem/core/os/memory.h"

namespace tandem::c10d::algorithms {
namespace {

using Kind = Step::Kind;

constexpr size_t kCacheLine = 64;

// Pieces of less than this on average are packed: a copy then costs less than a
// message.
constexpr size_t kMinUnpackedBytes = size_t{16} << 10;

size_t TotalBytes(absl::Span<const Region> pieces) {
  size_t total = 0;
  for (const Region& piece : pieces) total += piece.bytes;
  return total;
}

bool ShouldPack(absl::Span<const Region> pieces) {
  return pieces.size() > 1 &&
         TotalBytes(pieces) < pieces.size() * kMinUnpackedBytes;
}

// Returns the region that `pieces` make up, if each follows the one before.
std::optional<Region> JoinIfAdjacent(absl::Span<const Region> pieces) {
  Region whole = pieces[0];
  for (const Region& piece : pieces.subspan(1)) {
    if (piece != whole.Part(whole.bytes, piece.bytes)) return std::nullopt;
    whole.bytes += piece.bytes;
  }
  return whole;
}

// Returns one region that carries all of `pieces` as one message, or nothing if
// each is better sent alone. If that region is new scratch memory, this calls
// `on_placed(piece, place)` with the place of each piece in it.
template <typename OnPlaced>
std::optional<Region> Pack(PlanBuilder& builder,
                           absl::Span<const Region> pieces,
                           const OnPlaced& on_placed) {
  if (!ShouldPack(pieces)) return std::nullopt;
  if (const std::optional<Region> whole = JoinIfAdjacent(pieces)) return whole;
  const Region packed = builder.NewScratch(TotalBytes(pieces));
  size_t start = 0;
  for (const Region& piece : pieces) {
    on_placed(piece, packed.Part(start, piece.bytes));
    start += piece.bytes;
  }
  return packed;
}

}  // namespace

void PlanBuilder::Clear() {
  plan_.steps.clear();
  plan_.operands.clear();
  plan_.scratch_bytes.clear();
  plan_.has_wide_sums = false;
  plan_.assumes_no_overflow = false;
  scratch_in_use_.clear();
  has_put_off_agreement_ = false;
  StartScratch(0);
}

void PlanBuilder::StartScratch(int index) {
  if (index >= std::ssize(scratch_in_use_)) {
    scratch_in_use_.resize(index + 1);
    plan_.scratch_bytes.resize(index + 1);
  }
  scratch_in_use_[index] = 0;
  SelectScratch(index);
}

Region PlanBuilder::NewScratch(size_t bytes) {
  size_t& in_use = scratch_in_use_[scratch_index_];
  const Region region = {Region::kFirstScratch + scratch_index_, in_use, bytes};
  in_use += RoundUp(bytes, kCacheLine);
  size_t& size = plan_.scratch_bytes[scratch_index_];
  size = std::max(size, in_use);
  return region;
}

void PlanBuilder::Send(int peer, absl::Span<const Region> pieces,
                       Pending& pending) {
  const std::optional<Region> packed = Pack(
      *this, pieces, [&](Region piece, Region place) { Copy(piece, place); });
  if (packed) pieces = {&*packed, 1};
  for (const Region& piece : pieces) {
    if (piece.bytes == 0) continue;
    pending.steps.push_back(
        Add({.kind = Kind::kSend, .peer = peer, .region = piece}));
  }
}

void PlanBuilder::Receive(int peer, absl::Span<const Region> pieces,
                          Pending& pending) {
  const std::optional<Region> packed =
      Pack(*this, pieces, [&](Region piece, Region place) {
        pending.unpacking.emplace_back(place, piece);
      });
  if (packed) pieces = {&*packed, 1};
  for (const Region& piece : pieces) {
    if (piece.bytes == 0) continue;
    FinishAgreement();
    pending.steps.push_back(
        Add({.kind = Kind::kReceive, .peer = peer, .region = piece}));
  }
}

void PlanBuilder::Await(Pending& pending) {
  for (const uint32_t step : pending.steps) {
    FinishAgreement();
    Add({.kind = Kind::kAwait, .awaited = step});
  }
  for (const auto& [from, to] : pending.unpacking) Copy(from, to);
  pending.steps.clear();
  pending.unpacking.clear();
}

void PlanBuilder::Copy(Region from, Region to) {
  if (from != to) AddWithOperands({.kind = Kind::kCopy, .region = to}, {from});
}

void PlanBuilder::Reduce(absl::Span<const Region> operands, Region result,
                         kernels::ReductionStage stage) {
  AddWithOperands({.kind = Kind::kReduce, .stage = stage, .region = result},
                  operands);
}

void PlanBuilder::PostHeaders(const Topology::Team& team,
                              absl::Span<const Region> to) {
  // Starting after this rank spreads the first messages over all members.
  for (int i = 1; i < team.size(); ++i) {
    const int index = (team.index + i) % team.size();
    Add({.kind = Kind::kSendHeader,
         .peer = team.members[index],
         .region = to.empty() ? Region() : to[index]});
  }
  header_receives_.clear();
  for (int index = 0; index < team.size(); ++index) {
    if (index == team.index) continue;
    header_receives_.emplace_back(index, Add({.kind = Kind::kReceiveHeader,
                                              .peer = team.members[index]}));
  }
}

void PlanBuilder::MergeHeaders(absl::Span<const Region> from) {
  for (const auto& [index, step] : header_receives_) {
    Add({.kind = Kind::kMergeHeader,
         .awaited = step,
         .region = from.empty() ? Region() : from[index]});
  }
}

void PlanBuilder::Conclude(absl::Span<const Topology::Team> teams,
                           Region payload) {
  for (auto level = std::ssize(teams) - 1; level >= 0; --level) {
    const Topology::Team& team = teams[level];
    if (team.is_spare(team.index)) {
      const uint32_t receive =
          Add({.kind = Kind::kReceiveHeader,
               .peer = team.members[team.proxy_of(team.index)]});
      Add({.kind = Kind::kAdoptHeader, .awaited = receive, .region = payload});
      continue;
    }
    for (int spare = team.index + team.owners; spare < team.size();
         spare += team.owners) {
      Add({.kind = Kind::kSendHeader,
           .peer = team.members[spare],
           .region = payload});
    }
  }
  Add({.kind = Kind::kConclude});
}

void PlanBuilder::AgreeWithoutPayload(const Topology& topology,
                                      absl::Span<const Topology::Team> teams) {
  if (topology.levels() == 1) {
    PostHeaders(teams[0], {});
    has_put_off_agreement_ = true;
    return;
  }
  for (const Topology::Team& team : teams) {
    PostHeaders(team, {});
    MergeHeaders({});
  }
  Conclude(teams, {});
}

void PlanBuilder::FinishAgreement() {
  if (!std::exchange(has_put_off_agreement_, false)) return;
  MergeHeaders({});
  // The top level has no spares.
  Conclude({}, {});
}

uint32_t PlanBuilder::Add(const Step& step) {
  plan_.steps.push_back(step);
  return static_cast<uint32_t>(plan_.steps.size() - 1);
}

void PlanBuilder::AddWithOperands(Step step,
                                  absl::Span<const Region> operands) {
  if (step.region.bytes == 0) return;
  FinishAgreement();
  step.first_operand = static_cast<uint32_t>(plan_.operands.size());
  step.num_operands = static_cast<uint32_t>(operands.size());
  plan_.operands.insert(plan_.operands.end(), operands.begin(), operands.end());
  Add(step);
}

}  // namespace tandem::c10d::algorithms
