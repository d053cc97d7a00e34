// Implements ProcessGroup::Subgroup and Split, from c10d/process_group.h.

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "tandem/c10d/group/group_state.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns a hash of the list `ranks`, to name its subgroup in the store. It is
// the same in every process, and short enough for a key.
std::string DigestOfRanks(absl::Span<const int> ranks) {
  uint64_t digest = 0;
  for (const int rank : ranks) {
    digest = (digest + rank + 1) * 0x9E3779B97F4A7C15;
    digest ^= digest >> 29;
  }
  return absl::StrFormat("%016x", digest);
}

// Gathers `own` from every rank, and returns all the values in order of rank.
absl::StatusOr<std::vector<int64_t>> AllGatherIntegers(
    const ProcessGroup& group, absl::Span<const int64_t> own) {
  const auto count = static_cast<int64_t>(own.size());
  std::vector<int64_t> numbers(count * group.size());
  std::ranges::copy(own, numbers.begin() + count * group.rank());
  TANDEM_RETURN_IF_ERROR(RunOnGroupDevice(
      group, Tensor::Borrow(absl::MakeSpan(numbers)), [&](const Tensor& all) {
        TANDEM_ASSIGN_OR_RETURN(
            const Tensor part,
            all.Slice(0, count * group.rank(), count * (group.rank() + 1)));
        return group.AllGather(part, all).Wait();
      }));
  return numbers;
}

// Returns `error`, which is from the subgroup of `ranks`, with the ranks that
// it blames numbered as in the parent group.
absl::Status BlameParentRanks(const absl::Status& error,
                              absl::Span<const int> ranks) {
  std::vector<int> blamed;
  for (const int index : RanksAtFault(error)) {
    if (index < std::ssize(ranks)) blamed.push_back(ranks[index]);
  }
  return Blame(error, std::move(blamed));
}

}  // namespace

absl::StatusOr<ProcessGroup> ProcessGroup::State::FormSubgroup(
    absl::Span<const int> ranks, const SubgroupOptions& options) {
  TANDEM_ASSIGN_OR_RETURN(
      Rendezvous::Options rendezvous_options,
      rendezvous_->ForSubgroup(ranks, DigestOfRanks(ranks) + options.name));
  rendezvous_options.timeout =
      options.timeout.value_or(rendezvous_options.timeout);
  // A rank may close this group while the new one forms, so only a death
  // counts. The rendezvous asks about the ranks in ascending order, and one
  // answer from the backend serves for each such pass.
  const auto has_died = [this, ranks, dead = std::vector<int>(),
                         last_index = INT_MAX](int index) mutable {
    if (index <= std::exchange(last_index, index)) {
      const absl::Status peers = scheduler_->CheckPeers();
      if (absl::IsUnavailable(peers)) dead = RanksAtFault(peers);
    }
    return std::ranges::count(dead, ranks[index]) > 0;
  };
  rendezvous_options.has_left = has_died;
  return Form(std::move(rendezvous_options),
              {options.backend ? options.backend : settings_.backend,
               settings_.flight_record_folder,
               {ranks.begin(), ranks.end()}},
              options.publish);
}

absl::StatusOr<std::optional<ProcessGroup>> ProcessGroup::Subgroup(
    absl::Span<const int> ranks, const SubgroupOptions& options) const {
  TANDEM_RETURN_IF_ERROR(Annotate(state_->CheckNotInherited(), "Subgroup"));
  std::set<int> seen;
  for (const int member : ranks) {
    if (member < 0 || member >= size()) {
      return InvalidArgument("Subgroup: %d is not a rank of this group of %d",
                             member, size());
    }
    if (!seen.insert(member).second) {
      return InvalidArgument("Subgroup: rank %d is listed twice", member);
    }
  }
  if (ranks.empty()) return InvalidArgument("Subgroup: no rank is listed");
  if (!seen.contains(rank())) return std::nullopt;

  absl::StatusOr<ProcessGroup> group = state_->FormSubgroup(ranks, options);
  if (group.ok()) return *std::move(group);
  // List the members, since the error names ranks as the subgroup numbers them.
  return Annotate(
      group.status(),
      "cannot create the subgroup of " +
          (std::ranges::is_sorted(ranks)
               ? DescribeRanks(ranks)
               : "ranks " + absl::StrJoin(ranks, ", ") + ", in that order"));
}

absl::StatusOr<std::optional<ProcessGroup>> ProcessGroup::Split(
    std::optional<int> color, int key, const SubgroupOptions& options) const {
  TANDEM_RETURN_IF_ERROR(Annotate(state_->CheckNotInherited(), "Split"));
  constexpr int64_t kNoColor = INT64_MAX;
  // Rank r's colour is at index 2r, and its key at 2r + 1.
  const auto choices =
      AllGatherIntegers(*this, {color ? *color : kNoColor, key});
  TANDEM_RETURN_IF_ERROR(Annotate(choices.status(), "Split"));
  if (!color) return std::nullopt;
  std::vector<int> ranks;
  for (size_t peer = 0; peer < choices->size() / 2; ++peer) {
    if ((*choices)[2 * peer] == *color) ranks.push_back(static_cast<int>(peer));
  }
  std::ranges::sort(ranks, {}, [&](size_t peer) {
    return std::pair((*choices)[2 * peer + 1], peer);
  });
  absl::StatusOr<std::optional<ProcessGroup>> group = Subgroup(ranks, options);
  if (group.ok()) return group;
  // The caller cannot know the subgroup's numbers, so blame ranks by this
  // group's, as the allgather does.
  return BlameParentRanks(group.status(), ranks);
}

}  // namespace tandem::c10d
