#include "tandem/c10d/algorithms/whole_tensor.h"

#include "absl/container/inlined_vector.h"

namespace tandem::c10d::algorithms {
namespace {

// One region for each member of a team.
using ByMember = absl::InlinedVector<Region, Topology::kMaxTeamSize>;

// If all ranks are in one team, the algorithm also serves tensors that are too
// large for a header, as long as a rank sends no more than this in all. Beyond
// that, sending less is worth a second message's time.
constexpr size_t kMaxBytesSent = size_t{128} << 10;

// Returns the size of the tensor of `operation` as partial results. A small
// tensor always has wide sums, which cost it little.
size_t WidePartialBytes(const Operation& operation) {
  const Signature& signature = operation.signature;
  return signature.count * kernels::SizeOfPartial(signature.dtype(),
                                                  signature.op(),
                                                  /*wide=*/true);
}

// Sends `to` and receives `from` within `team`, along with its headers.
void ExchangeWithTeam(const Topology& topology, const Topology::Team& team,
                      size_t bytes, const ByMember& to, const ByMember& from,
                      PlanBuilder& builder) {
  if (bytes <= kMaxHeaderPayloadBytes) {
    builder.PostHeaders(team, to);
    builder.MergeHeaders(from);
    if (topology.levels() == 1) builder.Conclude({}, {});
    return;
  }
  builder.AgreeWithoutPayload(topology, {&team, 1});
  PlanBuilder::Pending pending;
  for (int i = 1; i < team.size(); ++i) {
    const int index = (team.index + i) % team.size();
    builder.Send(team.members[index], {to[index]}, pending);
  }
  builder.FinishAgreement();
  for (int index = 0; index < team.size(); ++index) {
    if (index == team.index) continue;
    builder.Receive(team.members[index], {from[index]}, pending);
  }
  builder.Await(pending);
}

void AddBroadcast(const Operation& operation, const Topology& topology,
                  absl::Span<const Topology::Team> teams,
                  PlanBuilder& builder) {
  const int root = operation.signature.root;
  const size_t bytes = operation.tensor().size();
  const Region output = {Region::kOutput, 0, bytes};
  // What arrives with a header must not reach the output until all have agreed.
  Region tensor = {Region::kInput, 0, bytes};
  if (operation.rank != root) {
    tensor =
        bytes <= kMaxHeaderPayloadBytes ? builder.NewScratch(bytes) : output;
  }
  for (int level = 0; level < std::ssize(teams); ++level) {
    const Topology::Team& team = teams[level];
    ByMember to(team.size());
    ByMember from(team.size());
    // Only the member on the root's side has the tensor by now.
    for (int index = 0; index < team.size(); ++index) {
      if (topology.ShareAChild(level, operation.rank, root)) {
        to[index] = tensor;
      } else if (topology.ShareAChild(level, team.members[index], root)) {
        from[index] = tensor;
      }
    }
    ExchangeWithTeam(topology, team, bytes, to, from, builder);
  }
  if (topology.levels() > 1) {
    // A root that is a spare is sent its own tensor, and must not write its
    // input.
    const bool root_is_spare =
        operation.rank == root && teams.back().is_spare(teams.back().index);
    builder.Conclude(teams, root_is_spare ? builder.NewScratch(bytes) : tensor);
  }
  if (operation.rank != root) builder.Copy(tensor, output);
}

void AddReduction(const Operation& operation, const Topology& topology,
                  absl::Span<const Topology::Team> teams,
                  PlanBuilder& builder) {
  const size_t bytes = operation.input.size();
  const Region result = operation.output.empty()
                            ? builder.NewScratch(bytes)
                            : Region{Region::kOutput, 0, bytes};
  Region value = {Region::kInput, 0, bytes};
  for (int level = 0; level < std::ssize(teams); ++level) {
    const Topology::Team& team = teams[level];
    const auto reduces = [&](int index) {
      if (operation.kind() == OpKind::kReduce && topology.levels() == 1) {
        return team.members[index] == operation.signature.root;
      }
      return !team.is_spare(index);
    };
    ByMember to(team.size());
    ByMember from(team.size());
    for (int index = 0; index < team.size(); ++index) {
      if (reduces(index)) to[index] = value;
      if (!reduces(team.index)) continue;
      from[index] =
          index == team.index ? value : builder.NewScratch(value.bytes);
    }
    ExchangeWithTeam(topology, team, value.bytes, to, from, builder);
    if (!reduces(team.index)) break;
    const bool is_top = level + 1 == topology.levels();
    value = is_top ? result : builder.NewScratch(WidePartialBytes(operation));
    builder.Reduce(from, value,
                   {.takes_partials = level > 0, .gives_partial = !is_top});
  }
  if (topology.levels() > 1) builder.Conclude(teams, result);
}

}  // namespace

bool SuitsWholeTensor(const Operation& operation, const Topology& topology) {
  const OpKind kind = operation.kind();
  if (kind != OpKind::kBroadcast && kind != OpKind::kAllReduce &&
      kind != OpKind::kReduce) {
    return false;
  }
  const size_t bytes = operation.tensor().size();
  if (topology.levels() == 1) {
    return bytes <= kMaxHeaderPayloadBytes ||
           bytes * (topology.ranks() - 1) <= kMaxBytesSent;
  }
  return (Reduces(kind) ? WidePartialBytes(operation) : bytes) <=
         kMaxHeaderPayloadBytes;
}

void AddWholeTensor(const Operation& operation, const Topology& topology,
                    absl::Span<const Topology::Team> teams,
                    PlanBuilder& builder) {
  builder.plan().has_wide_sums = true;
  if (operation.kind() == OpKind::kBroadcast) {
    return AddBroadcast(operation, topology, teams, builder);
  }
  AddReduction(operation, topology, teams, builder);
}

}  // namespace tandem::c10d::algorithms
