// Defines BackendsUnderTest (see conformance.h) as the backends that need no
// GPU: shm, Gloo and hybrid on CPU tensors, and shm and Gloo on host streams.

#include <memory>
#include <utility>

#include "tandem/c10d/c10d.h"
#include "tandem/tests/conformance/conformance.h"

namespace tandem::test {
namespace {

// Wraps a real context to simulate several hosts on one machine: it reports
// that ranks 0 and 1 share a host, ranks 2 and 3 another, and so on.
class PairsOfRanks final : public c10d::BackendContext {
 public:
  explicit PairsOfRanks(BackendContext& real) : real_(real) {
    const absl::Span<const c10d::Member> members = real.members().value();
    for (c10d::Member member : members) {
      member.network_id = std::to_string(member.rank / 2);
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
// pair of ranks, and TCP over loopback between the pairs.
c10d::BackendFactory HybridOnPairs(const Rank& /*rank*/) {
  return [](c10d::BackendContext& real) {
    PairsOfRanks context(real);
    return c10d::HybridBackend({.address = "127.0.0.1"})(context);
  };
}

}  // namespace

std::vector<BackendUnderTest> BackendsUnderTest() {
  const auto shm = [](const Rank&) { return c10d::ShmBackend(); };
  const auto gloo = [](const Rank&) { return c10d::GlooBackend(); };
  return {{"Shm", shm},
          {"Gloo", gloo},
          {"Hybrid", HybridOnPairs},
          {"ShmOnHostStreams", shm, Device::HostStreams},
          {"GlooOnHostStreams", gloo, Device::HostStreams}};
}

}  // namespace tandem::test
