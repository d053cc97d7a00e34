#ifndef TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_
#define TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <utility>

#include "tandem/c10d/event_count.h"
#include "tandem/core/deadline.h"
#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::nccl {

// Launches the operations of all groups on one GPU in the order in which they
// were issued. Kernels of two communicators deadlock if ranks start them in
// different orders, and NCCL lets only one thread at a time launch on a GPU.
//
// The order of launches is enough if NCCL carries it over to the GPU (see
// Library::orders_launches), and the kernels may then overlap. Otherwise each
// must wait for the end of the one before, by WaitForLastEnd and RecordEnd.
//
// For each operation a group calls Enqueue when it is issued, IsTurnOf until
// that returns true, and EndTurn once the operation is on its stream. A group
// is identified by its event count, on which the threads that advance it sleep.
//
// Thread-safe.
class LaunchOrder {
 public:
  // Returns the process's one LaunchOrder for `gpu`. Like the GPU's Device, it
  // lasts until exit.
  static LaunchOrder& Of(const Device& gpu) {
    static Mutex& mutex = *new Mutex;
    static auto& orders = *new std::map<int, LaunchOrder>;
    const MutexLock lock(mutex);
    return orders[gpu.index()];
  }

  // Adds one operation of `group` to the end of the queue.
  void Enqueue(EventCount* group) {
    const MutexLock lock(mutex_);
    queue_.push_back(group);
  }

  // Returns whether the operation at the front of the queue belongs to `group`,
  // which must have one queued. If not, it wakes the group whose turn it is,
  // which otherwise polls NCCL only once a millisecond.
  bool IsTurnOf(EventCount* group) {
    const MutexLock lock(mutex_);
    if (queue_.front() != group) {
      queue_.front()->NotifyAll();
      return false;
    }
    return failed_launch_.IsReady() || failed_launch_deadline_.Expired();
  }

  // Ends the turn of the operation at the front of the queue, and wakes the
  // group of the next.
  void EndTurn() {
    const MutexLock lock(mutex_);
    queue_.pop_front();
    if (!queue_.empty()) queue_.front()->NotifyAll();
  }

  // WaitForLastEnd makes `stream` wait for the operation that RecordEnd was
  // last called for, with that operation's stream. Call them only in a turn.
  void WaitForLastEnd(const Stream& stream) {
    if (last_stream_id_ != stream.id()) last_end_.WaitOn(stream);
  }
  void RecordEnd(const Stream& stream) {
    last_stream_id_ = stream.id();
    last_end_ = stream.Record();
  }

  // Removes all queued operations of a group that has failed. If it is the
  // group's turn, a thread of NCCL's may still be launching. The next turn then
  // waits for `aborted`, but only for a second, since an abort may also wait
  // for other streams and for graphs.
  void RemoveGroup(EventCount* group, Future<> aborted) {
    const MutexLock lock(mutex_);
    if (!queue_.empty() && queue_.front() == group) {
      failed_launch_ = std::move(aborted);
      failed_launch_deadline_ = Deadline::After(absl::Seconds(1));
    }
    std::erase(queue_, group);
  }

 private:
  Mutex mutex_;
  // The group of each operation that is not yet on its stream, oldest first.
  std::deque<EventCount*> queue_ ABSL_GUARDED_BY(mutex_);
  // What RemoveGroup makes the next turn wait for, and until when.
  Future<> failed_launch_ ABSL_GUARDED_BY(mutex_);
  Deadline failed_launch_deadline_ ABSL_GUARDED_BY(mutex_) = Deadline::Never();

  // What RecordEnd recorded. They belong to the group whose turn it is, and not
  // to `mutex_`, which must not be held during a call to the driver.
  uint64_t last_stream_id_ = 0;
  Event last_end_;
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_
