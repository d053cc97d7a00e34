// Implements ProcessGroup::Regroup, ProcessGroup::Grow and InitOptions::join,
// from c10d/process_group.h. The protocol is in c10d/job/membership.h, and this
// file connects it to real groups.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/c10d/group/group_state.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/os/unique_id.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// A Participant on the real clock, which forms its group with a function.
class RealParticipant final : public Participant {
 public:
  using Former =
      std::function<absl::StatusOr<ProcessGroup>(const JobPosition&)>;

  RealParticipant(Store& store, std::function<bool(int)> has_left, Former form)
      : store_(store), has_left_(std::move(has_left)), form_(std::move(form)) {}

  Store& store() override { return store_; }
  absl::Duration Now() override { return clock_.Elapsed(); }
  void Sleep(absl::Duration time) override { absl::SleepFor(time); }
  bool HasLeft(int rank) override { return has_left_(rank); }
  absl::Status FormGroup(const JobPosition& position) override {
    group_ = form_(position);
    return group_.status();
  }

  // Returns the result of the last FormGroup.
  const absl::StatusOr<ProcessGroup>& group() const { return group_; }

 private:
  Store& store_;
  const std::function<bool(int)> has_left_;
  const Former form_;
  const Stopwatch clock_;
  absl::StatusOr<ProcessGroup> group_;
};

// Returns how long the `size` ranks of a group with joiners wait for each other
// to arrive. It is short, since all were present in the vote a moment ago, and
// the members have no other way to notice that a joiner has died since.
absl::Duration ArrivalTimeout(int size) {
  return absl::Seconds(2) + size * absl::Milliseconds(2);
}

// Returns an error unless `earlier`, which is State::replacement_, is empty.
absl::Status CheckIsFirstCall(const std::optional<absl::Status>& earlier) {
  if (!earlier) return absl::OkStatus();
  return FailedPrecondition(
      "it was called on this group before, or Grow has begun to replace the "
      "group%s%s",
      earlier->ok() ? "" : "; that failed for good: ", earlier->message());
}

// Returns whether any rank of `group` has set `flag`, once all have called it.
absl::StatusOr<bool> IsSetOnAnyRank(const ProcessGroup& group, bool flag) {
  uint8_t value = flag ? 1 : 0;
  const Tensor on_host = Tensor::Borrow(absl::MakeSpan(&value, 1));
  TANDEM_RETURN_IF_ERROR(
      RunOnGroupDevice(group, on_host, [&](const Tensor& tensor) {
        return group.AllReduce(tensor, ReduceOp::kMax).Wait();
      }));
  return value != 0;
}

}  // namespace

JobPosition ProcessGroup::State::job_position() const {
  if (settings_.job) return *settings_.job;
  return {
      {rendezvous_->name(), rendezvous_->id()}, JobRecord::First(size_), rank_};
}

absl::StatusOr<ProcessGroup> ProcessGroup::State::Regroup(
    const RegroupOptions& options) {
  if (options.patience <= absl::ZeroDuration() || options.min_size < 1) {
    return InvalidArgument(
        "patience and min_size must be positive, not %s and %d",
        absl::FormatDuration(options.patience), options.min_size);
  }
  const absl::Status cause = scheduler_->EnsureFailed(
      Blame(Cancelled("%s began to regroup", rendezvous_->self().Describe()),
            {rank_}));
  return ReplaceGroup({cause, options.patience, options.min_size},
                      options.publish);
}

absl::StatusOr<bool> ProcessGroup::State::HasJoiners() {
  const MutexLock lock(watcher_mutex_);
  if (watcher_ == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(std::shared_ptr<Store> store,
                            rendezvous_->whole_store());
    TANDEM_ASSIGN_OR_RETURN(
        watcher_, JoinerWatcher::Start(std::move(store), job_position().keys));
  }
  return watcher_->has_joiners();
}

void ProcessGroup::State::StopWatchingForJoiners() {
  const MutexLock lock(watcher_mutex_);
  watcher_.reset();
}

absl::StatusOr<std::optional<ProcessGroup>> ProcessGroup::Grow(
    const GrowOptions& options) const {
  TANDEM_RETURN_IF_ERROR(Annotate(state_->CheckNotInherited(), "Grow"));
  // An error that may be this rank's alone must fail the group, or the peers
  // would wait.
  const auto fail = [&](const absl::Status& error) {
    Abort(MessageOf(error));
    return Annotate(error, "Grow");
  };
  if (options.patience <= absl::ZeroDuration() || options.min_size < 1 ||
      options.max_size < options.min_size) {
    return fail(InvalidArgument(
        "patience must be positive, and min_size from 1 to max_size; they are "
        "%s, %d and %d",
        absl::FormatDuration(options.patience), options.min_size,
        options.max_size));
  }
  if (size() < options.min_size) {
    return fail(FailedPrecondition("min_size is %d, and the group has %d",
                                   options.min_size, size()));
  }
  const int max_size = std::min(options.max_size, kMaxRanks);
  const absl::StatusOr<bool> has_joiners =
      rank() == 0 && size() < max_size ? state_->HasJoiners() : false;
  if (!has_joiners.ok()) return fail(has_joiners.status());
  const absl::StatusOr<bool> grows = IsSetOnAnyRank(*this, *has_joiners);
  if (!grows.ok()) return fail(grows.status());
  if (!*grows) return std::nullopt;
  if (options.before_admitting) {
    const absl::Status status =
        CatchExceptions([&] { return options.before_admitting(); });
    if (!status.ok()) return fail(status);
  }

  // This group stays open meanwhile, so that it shows which members die.
  absl::StatusOr<ProcessGroup> group = state_->ReplaceGroup(
      {absl::OkStatus(), options.patience, options.min_size, max_size},
      options.publish);
  if (!group.ok()) return fail(group.status());
  CloseOrAbort(absl::ZeroDuration()).IgnoreError();
  return *std::move(group);
}

absl::StatusOr<ProcessGroup> ProcessGroup::State::ReplaceGroup(
    const EpochChange& change,
    const std::function<void(ProcessGroup)>& publish) {
  StopWatchingForJoiners();
  {
    const MutexLock lock(replacement_mutex_);
    TANDEM_RETURN_IF_ERROR(CheckIsFirstCall(replacement_));
  }
  TANDEM_ASSIGN_OR_RETURN(const std::shared_ptr<Store> store,
                          rendezvous_->whole_store());
  const JobPosition from = job_position();
  // This group's keys are gone if the job has left this rank behind, which the
  // job's record then shows. They are also gone if the store has restarted.
  absl::Status store_status = rendezvous_->CheckStore(change.timeout);
  const bool is_left_behind =
      absl::IsUnavailable(store_status) &&
      store->Wait({from.keys.Record()}, absl::ZeroDuration()).ok();
  absl::Span<const Member> members;
  if (!is_left_behind) {
    TANDEM_RETURN_IF_ERROR(Annotate(rendezvous_->BlameStoreHost(store_status),
                                    "it needs a live store"));
    TANDEM_ASSIGN_OR_RETURN(members, rendezvous_->members());
  }
  {
    // Up to here, a call that has failed may be repeated.
    const MutexLock lock(replacement_mutex_);
    TANDEM_RETURN_IF_ERROR(CheckIsFirstCall(replacement_));
    replacement_ = absl::OkStatus();
  }

  // The new group keeps a copy of this function, which may outlive `this`. That
  // is safe because the group calls it only while it forms.
  const auto has_left = [this, members](int rank) {
    return rank >= 0 && rank != rank_ &&
           ((!members.empty() && members[rank_].SeesDead(members[rank])) ||
            scheduler_->backend().HasLeft(rank));
  };
  RealParticipant self(
      *store, has_left,
      [&](const JobPosition& to) -> absl::StatusOr<ProcessGroup> {
        const std::vector<int> ranks = to.record.RanksIn(from.record);
        TANDEM_ASSIGN_OR_RETURN(Rendezvous::Options options,
                                rendezvous_->ForSubgroup(ranks, ""));
        options.name = to.keys.GroupName(to.record.epoch);
        options.member_key = rendezvous_->member_key();
        options.regroup_timeout = change.timeout;
        if (std::ranges::count(ranks, -1) > 0) {
          options.arrival_timeout = ArrivalTimeout(to.record.size());
        }
        options.has_left = [has_left, ranks](int rank) {
          return has_left(ranks[rank]);
        };
        return Form(
            std::move(options),
            {settings_.backend, settings_.flight_record_folder, ranks, to},
            publish);
      });
  if (absl::Status error = ChangeEpoch(self, from, change); !error.ok()) {
    // An error that blames no rank is from the store.
    if (RanksAtFault(error).empty()) error = rendezvous_->BlameStoreHost(error);
    const MutexLock lock(replacement_mutex_);
    replacement_ = error;
    return error;
  }
  if (self.group()->rank() == 0) {
    rendezvous_->MarkLeftOut(self.group()->parent_ranks());
  }
  rendezvous_->MarkReplaced();
  return self.group();
}

absl::StatusOr<ProcessGroup> ProcessGroup::State::JoinRunningJob(
    Rendezvous::Options options, Settings settings,
    const std::function<void(ProcessGroup)>& publish) {
  const absl::Duration timeout =
      options.creation_timeout.value_or(options.timeout);
  TANDEM_RETURN_IF_ERROR(CheckSettings(options, settings));
  if (options.store == nullptr) {
    TANDEM_ASSIGN_OR_RETURN(const StoreAddress address,
                            StoreAddressFromEnvironment());
    TANDEM_ASSIGN_OR_RETURN(
        options.store,
        TcpStore::Connect(address.host, address.port, {.timeout = timeout}));
    options.store_host = address.host;
  }
  RealParticipant self(*options.store, nullptr, [&](const JobPosition& to) {
    settings.job = to;
    absl::StatusOr<ProcessGroup> group =
        Form({.placement = {to.rank, to.record.size()},
              .timeout = options.timeout,
              .store = options.store,
              .name = to.keys.GroupName(to.record.epoch),
              .creation_timeout = options.creation_timeout,
              .store_host = options.store_host,
              .member_key = options.member_key,
              .arrival_timeout = ArrivalTimeout(to.record.size())},
             settings, publish);
    if (!group.ok() && !options.member_key.empty()) {
      options.store->Delete(options.member_key).IgnoreError();
    }
    return group;
  });
  TANDEM_RETURN_IF_ERROR(JoinJob(self, options.name, UniqueId(), timeout));
  return self.group();
}

}  // namespace tandem::c10d
