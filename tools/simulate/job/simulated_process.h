#ifndef TANDEM_TOOLS_SIMULATE_JOB_SIMULATED_PROCESS_H_
#define TANDEM_TOOLS_SIMULATE_JOB_SIMULATED_PROCESS_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tandem/c10d/job/membership.h"
#include "tandem/tools/simulate/job/world.h"

namespace tandem::simulate {

// One process of a simulated job, as the real membership protocol sees it. Its
// methods run on the process's own fiber. Once the process has been killed they
// fail at once and have no effect, so that the fiber unwinds.
//
// Thread-compatible.
class SimulatedProcess final : public c10d::Participant {
 public:
  SimulatedProcess(World& world, ProcessState& state);

  c10d::Store& store() override { return *store_; }
  absl::Duration Now() override { return world_.time.now(); }
  void Sleep(absl::Duration time) override;
  bool HasLeft(int rank) override;
  absl::Status FormGroup(const c10d::JobPosition& position) override;

  // Closes the current group, if any, for that of the last FormGroup.
  void AdoptGroup();

  // Runs the collective of ProcessGroup::Grow, and returns whether rank 0 saw a
  // joiner while the group had fewer than `max_size` ranks.
  absl::StatusOr<bool> AskForJoiners(int max_size);

  // Returns this process's place in its current group, which it must have.
  const c10d::JobPosition& position() const { return *position_; }

  // Ends the process, unless it has been killed. Returns whether it had not.
  bool Exit();

 private:
  class StoreClient;

  bool is_running() const { return !state_.has_ended && !world_.is_over; }
  GroupState& group() { return world_.groups.at(position_->record.epoch); }

  // Polls `is_done` until it holds, and returns true; or returns false once
  // `timeout` has passed or the process has ended.
  bool Await(absl::Duration timeout, absl::FunctionRef<bool()> is_done);

  // Returns the error that `group` gets from its ranks that are known to have
  // ended, or OK if there are none.
  absl::Status CheckPeers(const GroupState& group);

  // Returns the ranks of `group` that are cut off from the others.
  std::vector<int> CutOffRanks(const GroupState& group);

  World& world_;
  ProcessState& state_;
  const std::unique_ptr<c10d::Store> store_;
  std::optional<c10d::JobPosition> position_;
  std::optional<c10d::JobPosition> formed_;  // By the last FormGroup.
};

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_JOB_SIMULATED_PROCESS_H_
