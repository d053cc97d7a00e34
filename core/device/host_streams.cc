// Implements Device::HostStreams, from core/device.h: a device on host memory,
// each of whose streams is a thread with a queue.

#include <atomic>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "tandem/core/async/user_code.h"
#include "tandem/core/device.h"
#include "tandem/core/executor.h"
#include "tandem/core/fork/fork.h"
#include "tandem/core/threading/mutex.h"

namespace tandem {
namespace {

// How many callbacks of one device's futures may block at once before they hold
// up others.
constexpr int kMaxCallbackThreads = 64;

// The future of the last work queued on a stream. It is separate from the
// stream so that the device can read it without keeping the stream alive.
struct LastWork {
  explicit LastWork(uint64_t id) : stream_id(id) {}

  const uint64_t stream_id;
  ForkSafeMutex mutex;
  Future<> future ABSL_GUARDED_BY(mutex);
};

// A stream whose queue is a ThreadPool of one thread. Every operation,
// including a copy, an event and a wait, is a host function in that queue. The
// callbacks of their futures run on the device's callback pool instead.
//
// If the system refuses its threads, the stream fails permanently, as a GPU's
// does after a fault: later work must not run without the work that was lost.
//
// Thread-safe. Enqueue holds the LastWork's mutex while it queues, so that
// LastWork is always the last in the queue.
class HostStream final : public internal::StreamImpl {
 public:
  explicit HostStream(std::shared_ptr<ThreadPool> callbacks)
      : callbacks_(std::move(callbacks)) {}

  const std::shared_ptr<LastWork>& last_work() const { return last_work_; }

  // Starts the stream's thread and one for callbacks, unless they exist.
  absl::Status StartThreads() {
    absl::Status status = callbacks_->StartFirstThread();
    if (status.ok()) status = thread_.StartFirstThread();
    return Annotate(status, "host stream");
  }

  Future<> Enqueue(HostFunction function) override {
    Promise<> promise(internal::NewState<void>(library_waits_.load() > 0));
    const MutexLock lock(last_work_->mutex);
    if (HasLostWork()) return last_work_->future;
    // A child made by fork has lost the threads.
    if (!std::exchange(has_been_used_, true) || stamp_.inherited()) {
      if (absl::Status started = StartThreads(); !started.ok()) {
        was_refused_ = true;
        return last_work_->future = Future<>(std::move(started));
      }
    }
    last_work_->future = promise.future();
    // Queued work holds the stream, so dropping a handle never waits for it.
    thread_.Execute([self = Ref<HostStream>::Share(this),
                     function = std::move(function),
                     promise = std::move(promise)]() mutable {
      self->Run(std::move(function), promise);
    });
    return last_work_->future;
  }

  Future<> Copy(void* to, const void* from, size_t bytes) override {
    return Enqueue([=] {
      std::memcpy(to, from, bytes);
      return absl::OkStatus();
    });
  }

  Future<> Fill(void* to, uint8_t value, size_t bytes) override {
    return Enqueue([=] {
      std::memset(to, value, bytes);
      return absl::OkStatus();
    });
  }

  Event Record() override {
    // An idle stream has already passed the event.
    if (const MutexLock lock(last_work_->mutex); last_work_->future.IsReady()) {
      return HasLostWork() ? last_work_->future : Event();
    }
    return Enqueue(absl::OkStatus);
  }

  void Wait(Ref<internal::FutureState> state) override {
    const int count = state->awaits_library() ? 1 : 0;
    library_waits_ += count;
    Enqueue([this, count, state = std::move(state)] {
      state->Await(Deadline::Never());
      library_waits_ -= count;
      return absl::OkStatus();
    });
  }

  absl::Status Synchronize() override {
    if (running_on_this_thread_ == this) {
      return FailedPrecondition(
          "Synchronize: work on a stream cannot wait for that stream");
    }
    TANDEM_RETURN_IF_ERROR(Record().Wait());
    const MutexLock lock(mutex_);
    return std::exchange(first_error_, absl::OkStatus());
  }

 private:
  // Returns whether work was refused a thread, or this process is a child made
  // by fork while the stream was busy. The results of that work are missing, so
  // the stream takes no more.
  bool HasLostWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(last_work_->mutex) {
    if (was_refused_) return true;
    const Future<>& last = last_work_->future;
    return stamp_.inherited() && last.IsReady() &&
           last.Wait() == internal::FutureState::InheritedError();
  }

  // Runs one queued function on the stream's thread. Destroys the function, and
  // only then sets `promise` to its result.
  void Run(HostFunction function, Promise<>& promise) {
    running_on_this_thread_ = this;
    const absl::Status status =
        CatchExceptions(std::exchange(function, nullptr));
    running_on_this_thread_ = nullptr;
    if (!status.ok()) {
      const MutexLock lock(mutex_);
      first_error_.Update(status);
    }
    // A callback that waits for later work of this stream must not hold it up.
    const internal::DeferUserCode defer(*callbacks_);
    promise.Set(status);
  }

  // The stream whose function the calling thread is running, if any. This lets
  // Synchronize refuse a call that would deadlock.
  static inline thread_local const HostStream* running_on_this_thread_ =
      nullptr;

  const ForkStamp stamp_;
  const std::shared_ptr<ThreadPool> callbacks_;
  const std::shared_ptr<LastWork> last_work_ = std::make_shared<LastWork>(id());
  // How many queued waits are for a state of which awaits_library() holds. It
  // then holds for the work that is queued behind them too.
  std::atomic<int> library_waits_ = 0;
  bool has_been_used_ ABSL_GUARDED_BY(last_work_->mutex) = false;
  bool was_refused_ ABSL_GUARDED_BY(last_work_->mutex) = false;
  ForkSafeMutex mutex_;
  // The first error of queued work since the last Synchronize.
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
  ThreadPool thread_{1};
};

// Creates HostStreams, and tracks their last work for BusyStreams. Thread-safe.
class HostStreamsDevice final : public internal::DeviceImpl {
 public:
  DeviceKind kind() const override { return DeviceKind::kHostStreams; }
  std::string name() const override { return "host streams"; }

  Ref<internal::StreamImpl> default_stream() override {
    return default_stream_;
  }

  absl::StatusOr<Ref<internal::StreamImpl>> NewStream() override {
    Ref<HostStream> stream = AddStream();
    TANDEM_RETURN_IF_ERROR(stream->StartThreads());
    return Ref<internal::StreamImpl>(std::move(stream));
  }

  std::vector<internal::BusyStream> BusyStreams() override {
    std::vector<internal::BusyStream> busy;
    const MutexLock lock(mutex_);
    for (const std::weak_ptr<LastWork>& weak : last_work_by_stream_) {
      if (const std::shared_ptr<LastWork> last_work = weak.lock()) {
        const MutexLock work_lock(last_work->mutex);
        if (!last_work->future.IsReady()) {
          busy.push_back({last_work->stream_id, last_work->future});
        }
      }
    }
    return busy;
  }

 private:
  // Creates a stream and adds it to `last_work_by_stream_`.
  Ref<HostStream> AddStream() {
    Ref<HostStream> stream = MakeRef<HostStream>(callbacks_);
    const MutexLock lock(mutex_);
    // Drop the entries of destroyed streams. Doing so only when the vector is
    // full keeps the amortised cost constant.
    if (last_work_by_stream_.size() == last_work_by_stream_.capacity()) {
      std::erase_if(last_work_by_stream_,
                    [](const auto& last_work) { return last_work.expired(); });
      last_work_by_stream_.reserve(2 * last_work_by_stream_.size());
    }
    last_work_by_stream_.push_back(stream->last_work());
    return stream;
  }

  const std::shared_ptr<ThreadPool> callbacks_ =
      std::make_shared<ThreadPool>(kMaxCallbackThreads);
  ForkSafeMutex mutex_;
  std::vector<std::weak_ptr<LastWork>> last_work_by_stream_
      ABSL_GUARDED_BY(mutex_);
  const Ref<internal::StreamImpl> default_stream_ = AddStream();
};

}  // namespace

Device Device::HostStreams() { return Device(MakeRef<HostStreamsDevice>()); }

}  // namespace tandem
