#ifndef TANDEM_CORE_DEVICE_H_
#define TANDEM_CORE_DEVICE_H_

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/promise.h"
#include "tandem/core/ref.h"

namespace tandem {

class Device;

// A point in a stream's queue: a future that succeeds when the stream passes
// it. Another stream waits for it with WaitOn.
using Event = Future<>;

using HostFunction = absl::AnyInvocable<absl::Status()>;

namespace internal {

// What each kind of device implements; see Stream and Device for the contracts.
class StreamImpl : public RefCounted {
 public:
  uint64_t id() const { return id_; }
  virtual Future<> Enqueue(HostFunction function) = 0;
  virtual Event Record() = 0;
  virtual void Wait(Ref<FutureState> state) = 0;
  virtual absl::Status Synchronize() = 0;

 protected:
  StreamImpl();

 private:
  const uint64_t id_;
};

class DeviceImpl : public RefCounted {
 public:
  virtual std::string name() const = 0;
  virtual Ref<StreamImpl> default_stream() = 0;
  virtual absl::StatusOr<Ref<StreamImpl>> NewStream() = 0;
};

}  // namespace internal

// A queue of work that a device runs in order. Queued work still runs after the
// last handle drops.
//
// The CPU has one stream, with no queue: its work runs on the calling thread.
//
// A copyable, thread-safe handle.
class Stream {
 public:
  // The CPU's stream.
  Stream() = default;

  Device device() const;
  bool is_cpu() const { return !impl_; }

  // A number that no other stream of this process has had. The CPU's is 0.
  uint64_t id() const { return impl_ ? impl_->id() : 0; }

  // Runs `host_function` in stream order. It may be move-only, returns void or
  // a Status, and may block. Its error or exception goes to the future, and
  // later work still runs.
  template <typename F>
  Future<> Enqueue(F host_function) const {
    if constexpr (std::is_void_v<std::invoke_result_t<F&>>) {
      return EnqueueFunction(
          [host_function = std::move(host_function)]() mutable {
            host_function();
            return absl::OkStatus();
          });
    } else {
      return EnqueueFunction(std::move(host_function));
    }
  }

  // Marks the end of the work queued so far.
  Event Record() const;

  // Waits for the work queued so far. Returns the first error of queued work
  // since the last call.
  absl::Status Synchronize() const;

  bool operator==(const Stream& other) const { return impl_ == other.impl_; }

 private:
  friend class Device;
  friend void internal::OrderStreamAfter(
      const Stream& stream, const Ref<internal::FutureState>& state);

  Stream(Ref<internal::DeviceImpl> device, Ref<internal::StreamImpl> impl)
      : device_(std::move(device)), impl_(std::move(impl)) {}

  Future<> EnqueueFunction(HostFunction function) const;

  // Both are null for the CPU, which makes its handles free to copy.
  Ref<internal::DeviceImpl> device_;
  Ref<internal::StreamImpl> impl_;
};

// Memory, and streams that work on it.
//
// A copyable, thread-safe handle.
class Device {
 public:
  // Host memory, with no queueing.
  static Device Cpu() { return Device(nullptr); }

  // A new device on host memory, each of whose streams is a thread and a queue.
  static Device HostStreams();

  bool is_cpu() const { return !impl_; }
  std::string name() const;

  Stream default_stream() const;
  absl::StatusOr<Stream> NewStream() const;

  bool operator==(const Device&) const = default;

 private:
  friend class Stream;

  explicit Device(Ref<internal::DeviceImpl> impl) : impl_(std::move(impl)) {}

  Ref<internal::DeviceImpl> impl_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_DEVICE_H_
