#ifndef TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_
#define TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_

#include <cstdint>
#include <deque>
#include <map>

#include "tandem/core/device.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d::nccl {

// Puts the operations of all groups on one GPU in the order of their issue.
// Kernels of two communicators deadlock if ranks run them in different orders,
// and NCCL lets only one thread at a time launch on a GPU.
//
// Thread-safe.
class LaunchOrder {
 public:
  // Like the GPU, it lasts until exit.
  static LaunchOrder& Of(const Device& gpu) {
    static Mutex& mutex = *new Mutex;
    static auto& orders = *new std::map<int, LaunchOrder>;
    const MutexLock lock(mutex);
    return orders[gpu.index()];
  }

  // Queues one operation of `group`.
  void Join(const void* group) {
    const MutexLock lock(mutex_);
    queue_.push_back(group);
  }

  // If that group's operation is next, orders `stream` after the last one and
  // returns true. Finish follows once the operation is on the stream.
  bool TryToStart(const void* group, const Stream& stream) {
    const MutexLock lock(mutex_);
    if (queue_.front() != group) return false;
    if (last_stream_id_ != stream.id()) last_end_.WaitOn(stream);
    return true;
  }
  void Finish(const Stream& stream) {
    const MutexLock lock(mutex_);
    queue_.pop_front();
    last_stream_id_ = stream.id();
    last_end_ = stream.Record();
  }

  // Withdraws all the operations of a group that has failed.
  void Leave(const void* group) {
    const MutexLock lock(mutex_);
    std::erase(queue_, group);
  }

 private:
  Mutex mutex_;
  std::deque<const void*> queue_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_stream_id_ ABSL_GUARDED_BY(mutex_) = 0;
  Event last_end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::c10d::nccl

#endif  // TANDEM_C10D_NCCL_ORDERING_LAUNCH_ORDER_H_
