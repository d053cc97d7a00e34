// Devices, their streams, and events. There are three kinds of device behind
// one interface: the CPU, host streams and CUDA. See docs/guides/devices.md.

#ifndef TANDEM_CORE_DEVICE_H_
#define TANDEM_CORE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/promise.h"
#include "tandem/core/ref.h"

namespace tandem {

class Device;

enum class DeviceKind { kCpu, kHostStreams, kCuda };

// A point in a stream's queue, as a future. The future succeeds when the stream
// passes that point, and fails only if the device does. To make another stream
// wait for it, call WaitOn.
using Event = Future<>;

// Host code that a stream runs in its turn; see Stream::Enqueue.
using HostFunction = absl::AnyInvocable<absl::Status()>;

namespace internal {

struct CombineParams;
class DeviceMemory;

// The implementation behind a Stream, which each kind of device but the CPU
// provides. A method that Stream also has follows the contract given there.
class StreamImpl : public RefCounted {
 public:
  uint64_t id() const { return id_; }
  virtual Future<> Enqueue(HostFunction function) = 0;
  virtual Future<> Copy(void* to, const void* from, size_t bytes) = 0;

  // Copies `count` pieces of `bytes` bytes each. The starts of consecutive
  // pieces lie `from_pitch` bytes apart in the source and `to_pitch` bytes
  // apart in the destination. The default queues one Copy for each piece.
  virtual Future<> CopyStrided(void* to, ptrdiff_t to_pitch, const void* from,
                               ptrdiff_t from_pitch, size_t bytes,
                               size_t count);

  virtual Future<> Fill(void* to, uint8_t value, size_t bytes) = 0;

  // Queues the kernel behind kernels::Combine. This is called only for a device
  // whose memory the host cannot reach.
  virtual absl::Status Combine(const CombineParams& /*params*/) {
    return absl::UnimplementedError("this device has no kernels");
  }

  virtual Event Record() = 0;

  // Does as Record, but may put off the recording until someone asks about the
  // event, which then also covers the work that was queued meanwhile. Such an
  // event is never part of a graph capture.
  virtual Event RecordLazily() { return Record(); }

  // Holds back the work queued from now on until `state` is final. This
  // implements Future::WaitOn.
  virtual void Wait(Ref<FutureState> state) = 0;

  // Implements TryWaitOn for an event that is pending.
  virtual bool TryWait(Ref<FutureState> state) {
    Wait(std::move(state));
    return true;
  }

  virtual absl::Status Synchronize() = 0;
  virtual bool IsCapturing() { return false; }

 protected:
  StreamImpl();

 private:
  const uint64_t id_;
};

// A stream that has unfinished work.
struct BusyStream {
  uint64_t stream_id;
  // The last work queued on the stream.
  Future<> work;
};

// The implementation behind a Device, which each kind of device but the CPU
// provides. A method that Device also has follows the contract given there.
class DeviceImpl : public RefCounted {
 public:
  virtual DeviceKind kind() const = 0;
  virtual int index() const { return 0; }
  virtual std::string name() const = 0;
  virtual Ref<StreamImpl> default_stream() = 0;
  virtual absl::StatusOr<Ref<StreamImpl>> NewStream() = 0;

  // Returns the device's own memory, or null if it uses the host's.
  virtual DeviceMemory* memory() { return nullptr; }

  // Returns the streams that have unfinished work, for the allocator's stream
  // checker. A device that does not see all the work queued on it returns none.
  virtual std::vector<BusyStream> BusyStreams() { return {}; }

  // Returns a single thread on which to run host code that queues work on this
  // device, as the autograd engine does.
  Executor& worker() { return worker_; }

 private:
  ThreadPool worker_{1};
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
  // Makes a handle to the CPU's stream.
  Stream() = default;

  // Wraps the implementation of a stream, which impl() returns. Users get their
  // streams from a Device instead.
  Stream(Ref<internal::DeviceImpl> device, Ref<internal::StreamImpl> impl)
      : device_(std::move(device)), impl_(std::move(impl)) {}
  internal::StreamImpl* impl() const { return impl_.get(); }

  Device device() const;
  bool is_cpu() const { return !impl_; }

  // Returns a number that no other stream of this process has had. The CPU's
  // stream has the id 0.
  uint64_t id() const { return impl_ ? impl_->id() : 0; }

  // Returns whether work queued here is being captured in a CUDA graph instead
  // of run.
  bool IsCapturing() const { return impl_ && impl_->IsCapturing(); }

  // Runs `host_function` in stream order. The function may be move-only, and
  // returns void or a Status. Its error or exception goes to the returned
  // future, and later work still runs. The function may block, except on a CUDA
  // stream, where it may neither block nor call CUDA.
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

  // Copies `bytes` bytes in stream order. Each range is in the memory of the
  // host or of this device, and the caller keeps it alive until the copy ends;
  // Tensor::CopyFrom does that by itself. On CUDA, a copy to or from host
  // memory that is not pinned may block the caller. The two ranges must not
  // overlap.
  Future<> Copy(void* to, const void* from, size_t bytes) const;

  // Sets `bytes` bytes to `value` in stream order. As with Copy, the caller
  // keeps the memory alive until the work ends.
  Future<> Fill(void* to, uint8_t value, size_t bytes) const;

  // Returns an event that marks the end of the work queued so far.
  Event Record() const;

  // Blocks until the work queued so far has ended. Returns the first error of
  // any queued work since the last call.
  absl::Status Synchronize() const;

  bool operator==(const Stream& other) const { return impl_ == other.impl_; }

 private:
  // Does the work of Enqueue, once the function's type is erased.
  Future<> EnqueueFunction(HostFunction function) const;

  // Both are null for the CPU, which makes its handles free to copy.
  Ref<internal::DeviceImpl> device_;
  Ref<internal::StreamImpl> impl_;
};

// A device: memory, and streams that work on it. To open a GPU, see
// core/cuda/cuda.h.
//
// A copyable, thread-safe handle.
class Device {
 public:
  // Returns the CPU: host memory, with work that runs at once on the calling
  // thread.
  static Device Cpu() { return Device(nullptr); }

  // Returns a new device on host memory, each of whose streams is a thread with
  // a queue.
  static Device HostStreams();

  // Wraps the implementation of a device, which impl() returns. Null stands for
  // the CPU.
  explicit Device(Ref<internal::DeviceImpl> impl) : impl_(std::move(impl)) {}
  internal::DeviceImpl* impl() const { return impl_.get(); }

  DeviceKind kind() const { return impl_ ? impl_->kind() : DeviceKind::kCpu; }
  bool is_cpu() const { return !impl_; }

  // Returns whether host code can read and write this device's memory.
  bool has_host_memory() const { return kind() != DeviceKind::kCuda; }

  // Returns the ordinal of a GPU, or 0 for any other device.
  int index() const { return impl_ ? impl_->index() : 0; }

  // Returns "cpu", "host streams", or a name such as "cuda:0".
  std::string name() const;

  Stream default_stream() const;

  // Creates a stream. The CPU has only one, which it returns every time.
  absl::StatusOr<Stream> NewStream() const;

  bool operator==(const Device&) const = default;

 private:
  Ref<internal::DeviceImpl> impl_;
};

namespace internal {

// Makes `stream` wait for `event` if its device can do that without the host,
// and returns whether it could. It never blocks. The CPU can wait for nothing,
// and a GPU only for an event that is already queued on a GPU.
//
// The library orders streams with this function or the next, and not with
// Future::WaitOn, which may leave a GPU waiting for the host.
bool TryWaitOn(const Event& event, const Stream& stream);

// Makes the work queued on `consumer` from now on wait for the work queued on
// `producer` so far, and returns the event at the end of that. Blocks until the
// event if TryWaitOn fails.
Event OrderStreams(const Stream& producer, const Stream& consumer);

}  // namespace internal

}  // namespace tandem

#endif  // TANDEM_CORE_DEVICE_H_
