#ifndef TANDEM_C10D_HYBRID_TOPOLOGY_HOSTS_H_
#define TANDEM_C10D_HYBRID_TOPOLOGY_HOSTS_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/c10d/backend.h"

namespace tandem::c10d::hybrid {

// How a group's ranks lie on its hosts.
struct Hosts {
  Hosts(absl::Span<const Member> members, int rank);

  std::vector<int>
      host_of;  // By rank. Hosts are numbered by their lowest rank.
  std::vector<int> leaders;  // By host: that lowest rank.
  std::vector<int>
      neighbours;  // The ranks of this host, this one too, ascending.
};

// Presents the ranks of one host to a backend as if they were the whole group.
// Members keep their ranks in the real one, for messages.
class HostContext final : public BackendContext {
 public:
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
  std::vector<Member> members_;
  int rank_ = 0;
};

}  // namespace tandem::c10d::hybrid

#endif  // TANDEM_C10D_HYBRID_TOPOLOGY_HOSTS_H_
