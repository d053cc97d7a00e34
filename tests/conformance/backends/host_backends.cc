// Defines BackendsUnderTest (see conformance.h) as the backends that need no
// GPU: shm, Gloo and hybrid on CPU tensors, and shm and Gloo on host streams.

#include "tandem/c10d/c10d.h"
#include "tandem/tests/conformance/conformance.h"
#include "tandem/tests/harness/hosts/simulated_hosts.h"

namespace tandem::test {
namespace {

// Returns the factory of a hybrid backend that uses shared memory within each
// pair of ranks, and TCP over loopback between the pairs.
c10d::BackendFactory HybridOnPairs(const Rank& /*rank*/) {
  return HybridOnSimulatedHosts([](int rank) { return rank / 2; });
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
