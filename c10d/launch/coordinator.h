#ifndef TANDEM_C10D_LAUNCH_COORDINATOR_H_
#define TANDEM_C10D_LAUNCH_COORDINATOR_H_

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tandem/c10d/launch/job_store.h"
#include "tandem/c10d/launch/launch_record.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::launcher {

// What the launcher's poll loop wants the store to know and to tell it.
struct SyncRequest {
  bool operator==(const SyncRequest&) const = default;

  NodeReport report;
  // The member keys to read. A key that leaves this set is deleted.
  std::set<std::string> member_keys;
  // How many processes have exited. It comes back in JobView::answers, and so
  // shows whether the keys were read after the latest exit.
  int exits = 0;
};

// What a launcher is waiting for until it has a place in a job.
enum class MeetingStage {
  kStore,       // An answer from the store.
  kEarlierJob,  // The end of the job on the store, or a sign that it runs.
  kLaunchers,   // The other launchers of its job.
};

// What the launcher last learned from the store.
struct JobView {
  absl::Status meeting;  // An error if the launcher gets no place in a job.
  MeetingStage stage = MeetingStage::kStore;
  LaunchRecord record;  // `record.started` is false until it has a place.
  std::optional<SyncRequest> answers;  // The request that this view answers.
  // The values of those of its member keys that were set, after `record` was
  // read. A key that the store has lost keeps its last known value.
  std::map<std::string, std::string> member_keys;
  std::set<std::string> suspects;   // The ids of nodes that seem to be lost.
  bool members_are_silent = false;  // See Heartbeats::MembersAreSilent.
};

// Makes all of a launcher's calls to the store, on a thread of its own, so that
// an outage of the store delays neither signals nor output.
//
// The thread connects and meets the other launchers. Then, at each heartbeat
// and whenever the request changes, it writes the latest SyncRequest to the
// store and reads a new JobView. It retries for as long as the store is away.
//
// Thread-safe.
class Coordinator {
 public:
  struct Options {
    StoreAddress store;
    Node self;  // Gives the node's id, host and number of ranks.
    int node_count;
    bool may_join_late;
    absl::Duration meeting_timeout;
    absl::Duration heartbeat_timeout;
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(Options options);

  // Interrupts any call to the store, and joins the thread.
  ~Coordinator();

  // Returns a descriptor that is readable when there is a new view.
  int view_fd() const { return view_event_.get(); }

  // Returns the latest view, or nullopt if it has been taken already.
  std::optional<JobView> TakeView();

  // Replaces the request. Does not block.
  void Request(SyncRequest request);

 private:
  Coordinator(Options options, Fd view_event, Fd request_event);

  // These run on the thread.
  void Run();
  absl::StatusOr<std::shared_ptr<TcpStore>> Connect(Deadline deadline);
  absl::StatusOr<LaunchRecord> Meet(Store& store, Deadline deadline);
  absl::Status Sync(Store& store);
  absl::Status SyncRecord(Store& store, const NodeReport& report);
  absl::Status DeleteRetiredKeys(Store& store);
  void Publish(JobView view);
  // Sleeps for `duration`, or until the request changes or the thread must end.
  void Pause(absl::Duration duration);

  const Options options_;
  const Fd view_event_;     // An eventfd that wakes the poll loop.
  const Fd request_event_;  // An eventfd that wakes the thread.
  std::atomic<bool> closing_ = false;

  // Only the thread uses these.
  Heartbeats heartbeats_;
  LaunchRecord record_;
  std::map<std::string, std::string> member_keys_;  // As last published.

  Mutex mutex_;
  std::shared_ptr<TcpStore> store_ ABSL_GUARDED_BY(mutex_);
  std::optional<SyncRequest> request_ ABSL_GUARDED_BY(mutex_);
  // Member keys that are yet to be deleted.
  std::vector<std::string> retired_keys_ ABSL_GUARDED_BY(mutex_);
  std::optional<JobView> view_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_COORDINATOR_H_
