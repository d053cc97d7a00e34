// The device whose streams are threads.

#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "tandem/core/async/user_code.h"
#include "tandem/core/device.h"
#include "tandem/core/executor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem {
namespace {

constexpr int kMaxCallbackThreads = 64;

// What the device knows of a stream, which it does not keep alive.
struct Tail {
  explicit Tail(uint64_t id) : stream_id(id) {}

  const uint64_t stream_id;
  Mutex mutex;
  Future<> work ABSL_GUARDED_BY(mutex);
};

class HostStream final : public internal::StreamImpl {
 public:
  explicit HostStream(std::shared_ptr<Executor> callbacks)
      : callbacks_(std::move(callbacks)) {}

  const std::shared_ptr<Tail>& tail() const { return tail_; }

  Future<> Enqueue(HostFunction function) override {
    Promise<> promise;
    const MutexLock lock(tail_->mutex);
    tail_->work = promise.future();
    // Queued work holds the stream, so dropping a handle never waits for it.
    thread_.Execute([self = Ref<HostStream>::Share(this),
                     function = std::move(function),
                     promise = std::move(promise)]() mutable {
      self->Run(std::move(function), promise);
    });
    return tail_->work;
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
    if (const MutexLock lock(tail_->mutex); tail_->work.IsReady()) return {};
    return Enqueue(absl::OkStatus);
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
  }

  static inline thread_local const HostStream* running_on_this_thread_ =
      nullptr;

  const std::shared_ptr<Executor> callbacks_;
  const std::shared_ptr<Tail> tail_ = std::make_shared<Tail>(id());
  Mutex mutex_;
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
  ThreadPool thread_{1};
};

class HostStreamsDevice final : public internal::DeviceImpl {
 public:
  DeviceKind kind() const override { return DeviceKind::kHostStreams; }
  std::string name() const override { return "host streams"; }

  Ref<internal::StreamImpl> default_stream() override {
    return default_stream_;
  }

  absl::StatusOr<Ref<internal::StreamImpl>> NewStream() override {
    return AddStream();
  }

  std::vector<internal::StreamTail> BusyStreams() override {
    std::vector<internal::StreamTail> busy;
    const MutexLock lock(mutex_);
    for (const std::weak_ptr<Tail>& weak : tails_) {
      if (const std::shared_ptr<Tail> tail = weak.lock()) {
        const MutexLock tail_lock(tail->mutex);
        if (!tail->work.IsReady()) {
          busy.push_back({tail->stream_id, tail->work});
        }
      }
    }
    return busy;
  }

 private:
  Ref<internal::StreamImpl> AddStream() {
    Ref<HostStream> stream = MakeRef<HostStream>(callbacks_);
    const MutexLock lock(mutex_);
    // Sweeping only when the list would grow keeps the cost constant.
    if (tails_.size() == tails_.capacity()) {
      std::erase_if(tails_, [](const auto& tail) { return tail.expired(); });
      tails_.reserve(2 * tails_.size());
    }
    tails_.push_back(stream->tail());
    return stream;
  }

  const std::shared_ptr<Executor> callbacks_ =
      std::make_shared<ThreadPool>(kMaxCallbackThreads);
  Mutex mutex_;
  std::vector<std::weak_ptr<Tail>> tails_ ABSL_GUARDED_BY(mutex_);
  const Ref<internal::StreamImpl> default_stream_ = AddStream();
};

}  // namespace

Device Device::HostStreams() { return Device(MakeRef<HostStreamsDevice>()); }

}  // namespace tandem
