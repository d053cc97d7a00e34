#ifndef TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_
#define TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_

#include <cstdint>
#include <deque>
#include <map>

#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::nccl {

// Launches the operations of all groups on one GPU in the order in which they
// were issued. Kernels of two communicators deadlock if ranks run them in
// different orders, and NCCL lets only one thread at a time launch on a GPU.
//
// For each operation a group calls Enqueue when it is issued, TryToStart until
// that returns true, and Finish once the operation is on its stream. A group is
// identified by any address that is unique to it.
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
  void Enqueue(const void* group) {
    const MutexLock lock(mutex_);
    queue_.push_back(group);
  }

  // Returns whether the operation at the front of the queue belongs to `group`,
  // which must have one queued. If so, also makes `stream` wait for the
  // previous operation on this GPU.
  bool TryToStart(const void* group, const Stream& stream) {
    const MutexLock lock(mutex_);
    if (queue_.front() != group) return false;
    if (last_stream_id_ != stream.id()) last_operation_end_.WaitOn(stream);
    return true;
  }

  // Ends the turn that TryToStart granted. The operation must be on `stream`.
  void Finish(const Stream& stream) {
    const MutexLock lock(mutex_);
    queue_.pop_front();
    last_stream_id_ = stream.id();
    last_operation_end_ = stream.Record();
  }

  // Removes all queued operations of a group that has failed.
  void RemoveGroup(const void* group) {
    const MutexLock lock(mutex_);
    std::erase(queue_, group);
  }

 private:
  Mutex mutex_;
  // The group of each operation that is not yet on its stream, oldest first.
  std::deque<const void*> queue_ ABSL_GUARDED_BY(mutex_);
  // The stream of the last operation launched, and an event at its end.
  uint64_t last_stream_id_ ABSL_GUARDED_BY(mutex_) = 0;
  Event last_operation_end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_
