#include "c10d/hybrid/topology/hosts.h"

#include <algorithm>
#include <utility>

#include "tandem/c10d/store/prefix_store.h"
#include "tandem/core/status.h"

namespace tandem::c10d::hybrid {

Hosts::Hosts(absl::Span<const Member> members, int rank) {
  for (const Member& member : members) {
    const auto leader = std::ranges::find_if(
        leaders, [&](int other) { return member.IsLocalTo(members[other]); });
    host_of.push_back(static_cast<int>(leader - leaders.begin()));
    if (leader == leaders.end()) leaders.push_back(member.rank);
    if (member.IsLocalTo(members[rank])) local_ranks.push_back(member.rank);
  }
}

HostContext::HostContext(BackendContext& group,
                         absl::Span<const Member> members, const Hosts& hosts)
    : group_(group) {
  for (const int local_rank : hosts.local_ranks) {
    if (local_rank == group.rank()) rank_ = static_cast<int>(members_.size());
    members_.push_back(members[local_rank]);
  }
}

// Exchanges among the whole group, and keeps only this host's values. That is
// safe because every host creates the same backend, so all ranks call Exchange
// equally often.
absl::StatusOr<std::vector<std::string>> HostContext::Exchange(
    std::string_view value) {
  TANDEM_ASSIGN_OR_RETURN(std::vector<std::string> all, group_.Exchange(value));
  std::vector<std::string> values;
  values.reserve(members_.size());
  for (const Member& member : members_) {
    values.push_back(std::move(all[member.rank]));
  }
  return values;
}

// Gives each host its own prefix, so that the hosts' keys do not collide.
std::shared_ptr<Store> HostContext::store() const {
  return std::make_shared<PrefixStore>(
      absl::StrFormat("host/%d", members_[0].rank), group_.store());
}

}  // namespace tandem::c10d::hybrid
