// The device whose streams are threads.

#include <atomic>
#include <memory>
#include <utility>

#include "tandem/core/device.h"
#include "tandem/core/executor.h"
#include "tandem/core/mutex.h"
#include "tandem/core/user_code.h"

namespace tandem {
namespace {

constexpr int kMaxCallbackThreads = 64;

class HostStream final : public internal::StreamImpl {
 public:
  explicit HostStream(std::shared_ptr<Executor> callbacks)
      : callbacks_(std::move(callbacks)) {}

  Future<> Enqueue(HostFunction function) override {
    Promise<> promise;
    Future<> future = promise.future();
    unfinished_.fetch_add(1);
    // Queued work holds the stream, so dropping a handle never waits for it.
    thread_.Execute([self = Ref<HostStream>::Share(this),
                     function = std::move(function),
                     promise = std::move(promise)]() mutable {
      self->Run(std::move(function), promise);
    });
    return future;
  }

  Event Record() override {
    return unfinished_.load() == 0 ? Event() : Enqueue(absl::OkStatus);
  }

  void Wait(Ref<internal::FutureState> state) override {
    Enqueue([state = std::move(state)] {
      state->Await(Deadline::Never());
      return absl::OkStatus();
    });
  }

  absl::Status Synchronize() override {
    if (running_on_this_thread_ == this) {
      return FailedPrecondition(
          "Synchronize: work on a stream cannot wait for that stream");
    }
    Record().Wait().IgnoreError();
    const MutexLock lock(mutex_);
    return std::exchange(first_error_, absl::OkStatus());
  }

 private:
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
    unfinished_.fetch_sub(1);
  }

  static inline thread_local const HostStream* running_on_this_thread_ =
      nullptr;

  const std::shared_ptr<Executor> callbacks_;
  std::atomic<size_t> unfinished_ = 0;
  Mutex mutex_;
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
  ThreadPool thread_{1};
};

class HostStreamsDevice final : public internal::DeviceImpl {
 public:
  std::string name() const override { return "host streams"; }

  Ref<internal::StreamImpl> default_stream() override {
    return default_stream_;
  }

  absl::StatusOr<Ref<internal::StreamImpl>> NewStream() override {
    return Ref<internal::StreamImpl>(MakeRef<HostStream>(callbacks_));
  }

 private:
  const std::shared_ptr<Executor> callbacks_ =
      std::make_shared<ThreadPool>(kMaxCallbackThreads);
  const Ref<HostStream> default_stream_ = MakeRef<HostStream>(callbacks_);
};

}  // namespace

Device Device::HostStreams() { return Device(MakeRef<HostStreamsDevice>()); }

}  // namespace tandem
