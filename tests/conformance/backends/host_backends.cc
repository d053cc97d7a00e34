// Defines BackendsUnderTest (see conformance.h) as the backends that need no
// GPU: each of them on CPU tensors, and shm and tcp on host streams.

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
  const auto tcp = [](const Rank&) { return c10d::TcpBackend(); };
  return {{"Shm", shm},
          {"Tcp", tcp},
          {"Hybrid", HybridOnPairs},
          {.name = "Ucx",
           .factory = [](const Rank&) { return c10d::UcxBackend(); },
           .environment = {{"UCX_TLS", "tcp"}}},
          {"Gloo", [](const Rank&) { return c10d::GlooBackend(); }},
          {"ShmOnHostStreams", shm, Device::HostStreams},
          {"TcpOnHostStreams", tcp, Device::HostStreams}};
}

}  // namespace tandem::test
