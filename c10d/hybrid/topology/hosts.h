// Divides a group's ranks by host, so that the hybrid backend can run a shm
// backend on each host.

#ifndef TANDEM_C10D_HYBRID_TOPOLOGY_HOSTS_H_
#define TANDEM_C10D_HYBRID_TOPOLOGY_HOSTS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/c10d/backend.h"

namespace tandem::c10d::hybrid {

// Which ranks of a group run on which host, as seen from one rank. Hosts are
// numbered from 0, in the order of their lowest ranks.
struct Hosts {
  Hosts(absl::Span<const Member> members, int rank);

  // Indexed by rank: the number of its host.
  std::vector<int> host_of;
  // Indexed by host: its lowest rank.
  std::vector<int> leaders;
  // The ranks on this rank's host, including this rank, in ascending order.
  std::vector<int> local_ranks;
};

// Presents the ranks of this host to a backend's factory as if they were the
// whole group. rank() and size() count only those ranks, but each Member keeps
// its rank in the real group, so that error messages name the right rank.
class HostContext final : public BackendContext {
 public:
  // `group` is the context of the whole group, and must outlive this object.
  // `members` are the members of that group.
  HostContext(BackendContext& group, absl::Span<const Member> members,
              const Hosts& hosts);

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }
  absl::StatusOr<absl::Span<const Member>> members() override {
    return members_;
  }
  Deadline deadline() const override { return group_.deadline(); }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override;
  std::shared_ptr<Store> store() const override;
  std::optional<std::string> store_host() const override {
    return group_.store_host();
  }

 private:
  BackendContext& group_;
  // The members on this host, and this rank's index among them.
  std::vector<Member> members_;
  int rank_ = 0;
};

}  // namespace tandem::c10d::hybrid

#endif  // TANDEM_C10D_HYBRID_TOPOLOGY_HOSTS_H_
