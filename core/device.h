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

// A point in a stream's queue: a future that succeeds when the stream passes
// it, and fails only if the device does. Another stream waits for it with
// WaitOn.
using Event = Future<>;

using HostFunction = absl::AnyInvocable<absl::Status()>;

namespace internal {

struct Combination;
class DeviceMemory;

// What each kind of device implements; see Stream and Device for the contracts.
class StreamImpl : public RefCounted {
 public:
  uint64_t id() const { return id_; }
  virtual Future<> Enqueue(HostFunction function) = 0;
  virtual Future<> Copy(void* to, const void* from, size_t bytes) = 0;
  // Copies `count` pieces of `bytes` each, whose starts lie a pitch apart. By
  // default that takes a Copy for each.
  virtual Future<> CopyPieces(void* to, ptrdiff_t to_pitch, const void* from,
                              ptrdiff_t from_pitch, size_t bytes, size_t count);
  virtual Future<> Fill(void* to, uint8_t value, size_t bytes) = 0;
  // Only a device whose memory is not the host's is asked.
  virtual absl::Status Combine(const Combination& /*whole*/) {
    return absl::UnimplementedError("this device has no kernels");
  }
  virtual Event Record() = 0;
  virtual void Wait(Ref<FutureState> state) = 0;
  virtual absl::Status Synchronize() = 0;
  virtual bool IsCapturing() { return false; }

 protected:
  StreamImpl();

 private:
  const uint64_t id_;
};

// The last work queued on a stream.
struct StreamTail {
  uint64_t stream_id;
  Future<> work;
};

class DeviceImpl : public RefCounted {
 public:
  virtual DeviceKind kind() const = 0;
  virtual int index() const { return 0; }
  virtual std::string name() const = 0;
  virtual Ref<StreamImpl> default_stream() = 0;
  virtual absl::StatusOr<Ref<StreamImpl>> NewStream() = 0;

  // Null if its memory is the host's.
  virtual DeviceMemory* memory() { return nullptr; }

  // The streams that have unfinished work, if the device sees all of it.
  virtual std::vector<StreamTail> BusyStreams() { return {}; }

  // One thread, for host code that queues work on this device.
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
  // The CPU's stream.
  Stream() = default;

  // For implementations of a device.
  Stream(Ref<internal::DeviceImpl> device, Ref<internal::StreamImpl> impl)
      : device_(std::move(device)), impl_(std::move(impl)) {}
  internal::StreamImpl* impl() const { return impl_.get(); }

  Device device() const;
  bool is_cpu() const { return !impl_; }

  // A number that no other stream of this process has had. The CPU's is 0.
  uint64_t id() const { return impl_ ? impl_->id() : 0; }

  // Whether its work is being captured in a CUDA graph instead of run.
  bool IsCapturing() const { return impl_ && impl_->IsCapturing(); }

  // Runs `host_function` in stream order. It may be move-only, and returns void
  // or a Status. Its error or exception goes to the future, and later work
  // still runs. It may block, except on CUDA, where it may not call CUDA
  // either.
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

  // These work, in stream order, on memory of the host or of this device, which
  // the caller keeps alive. Tensor::CopyFrom does that by itself. On CUDA, a
  // copy with host memory that is not pinned may block the caller.
  Future<> Copy(void* to, const void* from, size_t bytes) const;
  Future<> Fill(void* to, uint8_t value, size_t bytes) const;

  // Marks the end of the work queued so far.
  Event Record() const;

  // Waits for the work queued so far. Returns the first error of queued work
  // since the last call.
  absl::Status Synchronize() const;

  bool operator==(const Stream& other) const { return impl_ == other.impl_; }

 private:
  Future<> EnqueueFunction(HostFunction function) const;

  // Both are null for the CPU, which makes its handles free to copy.
  Ref<internal::DeviceImpl> device_;
  Ref<internal::StreamImpl> impl_;
};

// Memory, and streams that work on it. For a GPU, see core/cuda/cuda.h.
//
// A copyable, thread-safe handle.
class Device {
 public:
  // Host memory, with no queueing.
  static Device Cpu() { return Device(nullptr); }

  // A new device on host memory, each of whose streams is a thread and a queue.
  static Device HostStreams();

  // For implementations of a device.
  explicit Device(Ref<internal::DeviceImpl> impl) : impl_(std::move(impl)) {}
  internal::DeviceImpl* impl() const { return impl_.get(); }

  DeviceKind kind() const { return impl_ ? impl_->kind() : DeviceKind::kCpu; }
  bool is_cpu() const { return !impl_; }

  // Whether host code can read and write its memory.
  bool has_host_memory() const { return kind() != DeviceKind::kCuda; }

  // The ordinal of a GPU; otherwise 0.
  int index() const { return impl_ ? impl_->index() : 0; }
  std::string name() const;

  Stream default_stream() const;
  absl::StatusOr<Stream> NewStream() const;

  bool operator==(const Device&) const = default;

 private:
  Ref<internal::DeviceImpl> impl_;
};

}  // namespace tandem

#endif  // TANDEM_CORE_DEVICE_H_
