#include "tandem/c10d/launch/coordinator.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "absl/memory/memory.h"
#include "tandem/c10d/launch/meeting.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"
#include "tandem/core/threading/thread.h"

namespace tandem::c10d::launcher {
namespace {

// The timeout of one call to the store, and of one attempt to connect to it.
constexpr absl::Duration kStoreCallTimeout = absl::Seconds(10);

absl::StatusOr<Fd> OpenEvent() {
  return Fd::FromCall(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "eventfd");
}

void ClearEvent(const Fd& event) {
  eventfd_t count = 0;
  eventfd_read(event.get(), &count);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(
    Options options) {
  TANDEM_ASSIGN_OR_RETURN(Fd view_event, OpenEvent());
  TANDEM_ASSIGN_OR_RETURN(Fd request_event, OpenEvent());
  auto coordinator = absl::WrapUnique(new Coordinator(
      std::move(options), std::move(view_event), std::move(request_event)));
  TANDEM_ASSIGN_OR_RETURN(
      coordinator->thread_,
      StartThread(
          "tandem-launch", [self = coordinator.get()] { self->Run(); }));
  return coordinator;
}

Coordinator::Coordinator(Options options, Fd view_event, Fd request_event)
    : options_(std::move(options)),
      view_event_(std::move(view_event)),
      request_event_(std::move(request_event)),
      heartbeats_(options_.self.id, options_.heartbeat_timeout) {}

Coordinator::~Coordinator() {
  closing_ = true;
  eventfd_write(request_event_.get(), 1);
  {
    const MutexLock lock(mutex_);
    if (store_ != nullptr) store_->Close();
  }
  if (thread_.joinable()) thread_.join();
}

std::optional<JobView> Coordinator::TakeView() {
  ClearEvent(view_event_);
  const MutexLock lock(mutex_);
  return std::exchange(view_, std::nullopt);
}

void Coordinator::Request(SyncRequest request) {
  const MutexLock lock(mutex_);
  if (request_ == request) return;
  if (request_) {
    std::ranges::set_difference(request_->member_keys, request.member_keys,
                                std::back_inserter(retired_keys_));
  }
  request_ = std::move(request);
  eventfd_write(request_event_.get(), 1);
}

void Coordinator::Run() {
  const Deadline deadline = Deadline::After(options_.meeting_timeout);
  const absl::StatusOr<std::shared_ptr<TcpStore>> store = Connect(deadline);
  if (!store.ok()) return Publish({.meeting = store.status()});
  {
    const MutexLock lock(mutex_);
    store_ = *store;
  }
  absl::StatusOr<LaunchRecord> record = Meet(**store, deadline);
  if (!record.ok()) {
    return Publish({.meeting = Annotate(record.status(),
                                        "cannot join a job at " +
                                            HostPort(options_.store.host,
                                                     options_.store.port))});
  }
  record_ = *std::move(record);
  Publish({.record = record_});
  while (!closing_) {
    // The next call repeats whatever a failed one has left undone.
    Sync(**store).IgnoreError();
    Pause(heartbeats_.interval());
  }
}

// TcpStore::Connect cannot be interrupted. So each attempt has a thread of its
// own, which shares nothing with this object and may outlive it.
absl::StatusOr<std::shared_ptr<TcpStore>> Coordinator::Connect(
    Deadline deadline) {
  using Result = absl::StatusOr<std::shared_ptr<TcpStore>>;
  while (true) {
    std::packaged_task<Result()> attempt(
        [address = options_.store,
         timeout = std::min(deadline.Remaining(), kStoreCallTimeout)] {
          return TcpStore::Connect(
              address.host, address.port,
              {.timeout = kStoreCallTimeout, .connect_timeout = timeout});
        });
    std::future<Result> result = attempt.get_future();
    TANDEM_ASSIGN_OR_RETURN(std::thread thread,
                            StartThread("tandem-connect", std::move(attempt)));
    while (result.wait_for(std::chrono::milliseconds(20)) !=
           std::future_status::ready) {
      if (!closing_) continue;
      thread.detach();
      return Cancelled("the launcher is exiting");
    }
    thread.join();
    Result store = result.get();
    if (!absl::IsDeadlineExceeded(store.status())) return store;
    if (deadline.Expired()) {
      return DeadlineExceeded(
          "gave up after %s: %s; start one on that host with `store_server "
          "--host=%s --port=%d`",
          absl::FormatDuration(options_.meeting_timeout),
          store.status().message(), options_.store.host, options_.store.port);
    }
  }
}

absl::StatusOr<LaunchRecord> Coordinator::Meet(Store& store,
                                               Deadline deadline) {
  Meeting meeting(options_.self, options_.node_count, options_.may_join_late,
                  heartbeats_);
  // Poll often, so that the job starts promptly, but less so in a large job.
  const absl::Duration interval = std::min(
      heartbeats_.interval(), absl::Milliseconds(50 + options_.node_count));
  while (!closing_) {
    const absl::StatusOr<std::optional<LaunchRecord>> record =
        meeting.Poll(store);
    if (record.ok() && *record) return **record;
    if (!record.ok() && !absl::IsUnavailable(record.status()) &&
        !absl::IsDeadlineExceeded(record.status())) {
      return record.status();
    }
    if (deadline.Expired()) {
      return DeadlineExceeded(
          "gave up after %s: %s",
          absl::FormatDuration(options_.meeting_timeout),
          record.ok() ? meeting.obstacle() : MessageOf(record.status()));
    }
    Publish({.stage = !record.ok()            ? MeetingStage::kStore
                      : meeting.has_arrived() ? MeetingStage::kLaunchers
                                              : MeetingStage::kEarlierJob});
    Pause(interval);
  }
  return Cancelled("the launcher is exiting");
}

absl::Status Coordinator::Sync(Store& store) {
  JobView view;
  {
    const MutexLock lock(mutex_);
    view.answers = request_;
  }
  if (!view.answers) return heartbeats_.Send(store, record_);
  TANDEM_RETURN_IF_ERROR(DeleteRetiredKeys(store));
  TANDEM_RETURN_IF_ERROR(SyncRecord(store, view.answers->report));
  TANDEM_ASSIGN_OR_RETURN(view.member_keys,
                          ReadMemberKeys(store, view.answers->member_keys));
  // A process stays a member when the store loses its key.
  if (record_.lost_by_store) view.member_keys.merge(member_keys_);
  member_keys_ = view.member_keys;
  view.record = record_;
  for (const Node& node : record_.nodes) {
    if (node.is_active() && heartbeats_.IsSuspect(node)) {
      view.suspects.insert(node.id);
    }
  }
  view.members_are_silent = heartbeats_.MembersAreSilent();
  Publish(std::move(view));
  return absl::OkStatus();
}

// Sends a heartbeat, adds `report` and any lost nodes to the store's record,
// and copies the result to `record_`.
absl::Status Coordinator::SyncRecord(Store& store, const NodeReport& report) {
  const std::string& id = options_.self.id;
  while (true) {
    TANDEM_ASSIGN_OR_RETURN(const std::optional<LaunchRecord> current,
                            ReadRecord(store));
    if (current && current->generation != record_.generation) {
      // The store has gone on to another job, so the rest of this one is over.
      for (Node& node : record_.nodes) {
        if (node.is_active()) node.state = NodeState::kEnded;
      }
      record_.lost_by_store = true;
      record_.Apply(id, report);
      return absl::OkStatus();
    }
    // A store that has restarted may have lost the record, or its last changes.
    const bool has_record = current && current->started;
    LaunchRecord desired = has_record ? *current : record_;
    if (!has_record) desired.lost_by_store = true;
    if (desired.Find(id) == nullptr) desired.nodes.push_back(*record_.Find(id));
    TANDEM_RETURN_IF_ERROR(heartbeats_.Send(store, desired));
    TANDEM_RETURN_IF_ERROR(heartbeats_.Observe(store, desired));
    for (Node& node : desired.nodes) {
      if (node.is_active() && heartbeats_.IsLost(node)) desired.MarkLost(node);
    }
    desired.Apply(id, report);
    TANDEM_ASSIGN_OR_RETURN(const bool replaced,
                            ReplaceRecord(store, current, desired));
    if (replaced) {
      record_ = std::move(desired);
      return absl::OkStatus();
    }
  }
}

absl::Status Coordinator::DeleteRetiredKeys(Store& store) {
  std::vector<std::string> keys;
  {
    const MutexLock lock(mutex_);
    keys = retired_keys_;
  }
  for (const std::string& key : keys) {
    TANDEM_RETURN_IF_ERROR(store.Delete(key).status());
  }
  const MutexLock lock(mutex_);
  retired_keys_.erase(retired_keys_.begin(),
                      retired_keys_.begin() + std::ssize(keys));
  return absl::OkStatus();
}

void Coordinator::Publish(JobView view) {
  const MutexLock lock(mutex_);
  view_ = std::move(view);
  eventfd_write(view_event_.get(), 1);
}

void Coordinator::Pause(absl::Duration duration) {
  AwaitReady(request_event_.get(), POLLIN, Deadline::After(duration))
      .IgnoreError();
  ClearEvent(request_event_);
}

}  // namespace tandem::c10d::launcher
