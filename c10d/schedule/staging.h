// Turns an operation's tensors into contiguous bytes that the backend can
// access. A single contiguous tensor in such memory is used in place. A strided
// tensor, a list of tensors, or a GPU's tensor for a host backend is packed: it
// is copied into a temporary buffer before the operation, out of it afterwards,
// or both. A batch's send is also packed if one of its receives overwrites it.

#ifndef TANDEM_C10D_SCHEDULE_STAGING_H_
#define TANDEM_C10D_SCHEDULE_STAGING_H_

#include <map>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// Chooses the memory and the stream with which one group packs a tensor.
//
// Thread-safe.
class Staging {
 public:
  // How to pack the tensors of one device.
  struct Route {
    Allocator memory;  // Allocates the packed bytes.
    Stream stream;     // Runs the copies.
  };

  explicit Staging(const Backend& backend)
      : backend_route_{backend.allocator(), backend.stream()},
        backend_can_capture_(backend.CanCapture()) {}

  const Stream& backend_stream() const { return backend_route_.stream; }
  bool backend_can_capture() const { return backend_can_capture_; }

  // Returns whether the backend can use the bytes of `storage` where they are.
  bool BackendCanAccess(const Storage& storage) const {
    if (backend_route_.stream.is_cpu() && storage.is_cpu()) return true;
    const Device device = storage.stream().device();
    return backend_route_.stream.is_cpu()
               ? device.has_host_memory()
               : device == backend_route_.stream.device();
  }

  // Returns the route for a tensor in `storage`. That is the backend's own
  // allocator and stream if it can access the storage. A GPU's tensor reaches a
  // host backend through pinned memory, on a stream kept for that GPU. A device
  // backend refuses tensors from elsewhere with Unimplemented.
  absl::StatusOr<Route> RouteFor(const Storage& storage);

 private:
  const Route backend_route_;
  const bool backend_can_capture_;
  Mutex mutex_;
  // The routes through pinned memory, by device index. Created on first use.
  std::map<int, Route> by_gpu_ ABSL_GUARDED_BY(mutex_);
};

// Keeps the tensors of one operation alive, and owns the packed copies of those
// that the backend cannot use in place.
//
// Thread-compatible.
class Buffers {
 public:
  // Adds `tensors`, which have one element type, and returns the bytes in which
  // the backend will find their elements end to end. `reads` and `writes` say
  // what the operation does with them, and so whether CopyIn and CopyOut copy
  // them if they are packed.
  absl::StatusOr<Bytes> Add(absl::Span<const Tensor> tensors, bool reads,
                            bool writes, Staging& staging) {
    if (tensors.size() != 1 || !tensors[0].is_contiguous() ||
        !staging.BackendCanAccess(tensors[0].storage())) {
      return Pack(tensors, reads, writes, staging);
    }
    const Tensor& only = tensors[0];
    only.RecordStream(staging.backend_stream());
    KeepAlive(only.storage());
    return Bytes(only.data<std::byte>(), only.nbytes());
  }

  // Works like Add, but never uses a tensor in place. Allocates one buffer for
  // all of `tensors`, and notes the copies to make. It copies nothing yet.
  absl::StatusOr<Bytes> Pack(absl::Span<const Tensor> tensors, bool reads,
                             bool writes, Staging& staging);

  // Keeps `storage` alive until Clear.
  void KeepAlive(const Storage& storage) { storages_.push_back(storage); }

  // Records `stream` on the tensors that are used in place.
  void RecordStream(const Stream& stream) const {
    for (const Storage& storage : storages_) storage.RecordStream(stream);
  }

  // Returns whether no tensor is packed.
  bool AreAllInPlace() const { return copies_.empty(); }

  // Starts to copy the tensors that the operation reads into their packed
  // bytes. It is called when the operation's turn comes and not at its issue,
  // when earlier operations may still be writing the tensors.
  Future<> CopyIn() const {
    return copies_.empty() ? Future<>() : Copy(/*copies_in=*/true);
  }

  // Starts to copy the packed bytes into the tensors that the operation writes.
  Future<> CopyOut() const {
    return copies_.empty() ? Future<>() : Copy(/*copies_in=*/false);
  }

  // Releases all tensors and packed bytes.
  void Clear() {
    storages_.clear();
    copies_.clear();
  }

 private:
  // A tensor that is packed, and its share of the packed bytes.
  struct PackedCopy {
    Tensor original;
    Tensor packed;
    Stream stream;  // Runs the copies between the two.
    bool reads;
    bool writes;
  };

  // Starts the copies of CopyIn or CopyOut, and returns a future for them all.
  Future<> Copy(bool copies_in) const;

  // Of the tensors that are used in place. Room for an input and an output
  // means that KeepAlive cannot fail for a plain call.
  absl::InlinedVector<Storage, 2> storages_;
  std::vector<PackedCopy> copies_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_STAGING_H_
