// Runs the hybrid backend on one machine as if its ranks were on several hosts.

#ifndef TANDEM_TESTS_HARNESS_HOSTS_SIMULATED_HOSTS_H_
#define TANDEM_TESTS_HARNESS_HOSTS_SIMULATED_HOSTS_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/c10d/hybrid/hybrid.h"

namespace tandem::test {

// Returns the number of the host on which a rank should seem to be.
using HostOfRank = std::function<int(int rank)>;

// Wraps a real context, and reports its members as being on other hosts.
class SimulatedHosts final : public c10d::BackendContext {
 public:
  SimulatedHosts(BackendContext& real, const HostOfRank& host_of)
      : real_(real) {
    const absl::Span<const c10d::Member> members = real.members().value();
    for (c10d::Member member : members) {
      member.network_id = std::to_string(host_of(member.rank));
      members_.push_back(std::move(member));
    }
  }

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  absl::StatusOr<absl::Span<const c10d::Member>> members() override {
    return members_;
  }
  Deadline deadline() const override { return real_.deadline(); }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view value) override {
    return real_.Exchange(value);
  }
  std::shared_ptr<c10d::Store> store() const override { return real_.store(); }
  std::optional<std::string> store_host() const override {
    return std::nullopt;
  }

 private:
  BackendContext& real_;
  std::vector<c10d::Member> members_;
};

// Returns the factory of a hybrid backend that uses shared memory within each
// simulated host, and TCP over loopback between them.
inline c10d::BackendFactory HybridOnSimulatedHosts(HostOfRank host_of) {
  return [host_of = std::move(host_of)](c10d::BackendContext& real) {
    SimulatedHosts context(real, host_of);
    return c10d::HybridBackend({.address = "127.0.0.1"})(context);
  };
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_HOSTS_SIMULATED_HOSTS_H_
