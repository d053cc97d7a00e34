#ifndef TANDEM_TOOLS_SIMULATE_SIMULATED_GROUP_H_
#define TANDEM_TOOLS_SIMULATE_SIMULATED_GROUP_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/operation.h"
#include "tandem/tools/simulate/in_process_network.h"

namespace tandem::simulate {

// A group whose ranks all run in the calling thread. Each has the Executor and
// the FailureProtocol of a real rank, on an InProcessNetwork.
//
// Time passes in rounds. In each, every rank works until it must wait, and then
// the network delivers. There are no deadlines, so a rank that is left waiting
// when nothing more can move is reported as hung.
//
// Thread-compatible.
class SimulatedGroup {
 public:
  // The death of `rank` once `after_rounds` have passed.
  struct Kill {
    int rank;
    int after_rounds;
  };

  struct Outcome {
    std::vector<absl::Status> statuses;  // By rank. Internal if it has hung.
    int rounds = 0;
  };

  // With a `seed`, links are delayed at random. Otherwise every message takes
  // one round.
  explicit SimulatedGroup(c10d::algorithms::Topology topology,
                          std::optional<uint32_t> seed = std::nullopt);
  ~SimulatedGroup();

  // Runs one collective, given as each rank's operation. A killed rank's status
  // is Aborted. After any error, the group can only be destroyed.
  Outcome Run(absl::Span<const c10d::Operation> operations,
              std::optional<Kill> kill = std::nullopt);

  // The costs are those of the last Run.
  const InProcessNetwork& network() const { return network_; }

 private:
  struct Rank;

  // Bytes on their way over a control link.
  struct ControlMessage {
    int from;
    int to;
    std::string bytes;
  };

  // Lets `rank` work until it must wait, and ends its collective if it can.
  void Advance(int rank);

  // Returns the error with which a stalled `rank` must fail, if any. This
  // stands for NetworkBackend::CheckPeers.
  absl::Status CheckPeers(int rank);

  // Ends `rank` as kill -9 would, and returns the ranks that notice.
  std::vector<int> Terminate(int rank);

  const std::shared_ptr<const c10d::algorithms::Topology> topology_;
  // The ranks' control links follow this one.
  const c10d::algorithms::Topology flat_;
  std::vector<c10d::Member> members_;
  InProcessNetwork network_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<ControlMessage> control_messages_;
  std::optional<std::mt19937> random_;
};

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_SIMULATED_GROUP_H_
