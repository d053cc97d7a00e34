#ifndef TANDEM_C10D_GLOO_BACKEND_NETWORK_H_
#define TANDEM_C10D_GLOO_BACKEND_NETWORK_H_

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/gloo/backend/collectives.h"
#include "tandem/c10d/gloo/backend/links.h"
#include "tandem/c10d/gloo/backend/transport.h"
#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/net/failure_detector.h"
#include "tandem/c10d/network_options.h"
#include "tandem/core/executor.h"

namespace tandem::c10d::gloo {

// The Gloo backend. Its threads make the blocking calls, and notify the event
// count when each ends.
class Network final : public Backend {
 public:
  // Connects to all peers. The backend notifies `event_count`, if one is given,
  // instead of an event count of its own.
  static absl::StatusOr<std::unique_ptr<Network>> Connect(
      BackendContext& context, NetworkOptions options,
      EventCount* event_count = nullptr);

  // Returns how many descriptors Connect needs for a group of `ranks`: for each
  // peer one of Gloo's and one of the failure detector's, and a few besides.
  static size_t DescriptorsFor(size_t ranks) { return 2 * ranks + 3; }

  ~Network() override { Disconnect(); }

  std::string_view name() const override { return "gloo"; }
  EventCount& doorbell() override { return detector_->event_count(); }
  void Begin(Operation& operation) override;
  absl::StatusOr<Progress> Advance(Operation& operation) override;
  bool AreTransfersQuiet() override { return matcher_->AreTransfersQuiet(); }
  bool ReportFinishedTo(std::vector<const Operation*>& finished) override {
    matcher_->ReportFinishedTo(finished);
    return true;
  }
  absl::Status CheckPeers() override;
  bool HasLeft(int rank) const override { return detector_->HasLeft(rank); }
  absl::Status BlameStragglers(const Operation& operation) override;
  void Fail(const absl::Status& cause) override;
  void Close() override;

  // Does CheckPeers for a collective that all ranks have begun. A peer that has
  // ended may then have done its part, so it counts only if a wait for it
  // fails.
  absl::Status CheckAwaitedPeers();

  // Begin's two halves for a collective: see Collectives. Each is then advanced
  // as an operation is. `flag` runs on a thread of the backend, and gives the
  // flag of Collectives::Agree.
  void BeginAgreement(const Operation& operation,
                      bool (*flag)(const Operation&));
  void BeginAmong(const Operation& operation, std::vector<int> ranks);

  // Returns whether any rank set its flag in the agreement that is just done.
  bool any_flag_set() const { return collectives_->any_flag_set(); }

 private:
  Network(std::unique_ptr<FailureDetector> detector, int rank);

  absl::Status Start(BackendContext& context, const std::string& address);
  absl::StatusOr<Progress> AdvanceCollective(const Operation& operation);
  void Run(absl::AnyInvocable<absl::Status()> collective);
  absl::Status Explain(int lost_peer);
  // Adds this rank's name to `status` if that says it has run out of something,
  // since all ranks will report it.
  absl::Status NameThisRank(const absl::Status& status) const;
  void Flush();
  void Disconnect();

  const std::unique_ptr<FailureDetector> detector_;
  const int rank_;
  std::vector<int> all_ranks_;

  // Disconnect ends the first three; the rest hold bytes that those may touch.
  // The first runs from Connect on, so no collective can be refused a thread.
  std::optional<ThreadPool> collective_thread_;
  std::optional<ThreadPool> link_threads_;
  std::unique_ptr<Transport> transport_;
  std::optional<Collectives> collectives_;
  std::optional<ThreadedLinks> links_;
  std::optional<MessageMatcher> matcher_;

  int pending_ = 0;  // How many operations have been begun and are not done.
  std::atomic<bool> collective_ended_ = false;
  absl::Status collective_status_;  // Once it has ended.
  std::optional<Signature> last_finished_;
  std::optional<Deadline> explanation_deadline_;
};

}  // namespace tandem::c10d::gloo

#endif  // TANDEM_C10D_GLOO_BACKEND_NETWORK_H_
