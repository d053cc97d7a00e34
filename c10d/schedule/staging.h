// How tensors become the contiguous bytes that a backend can reach.

#ifndef TANDEM_C10D_SCHEDULE_STAGING_H_
#define TANDEM_C10D_SCHEDULE_STAGING_H_

#include <map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/backend.h"
#include "tandem/core/future.h"
#include "tandem/core/tensor.h"
#include "tandem/core/threading/mutex.h"

namespace tandem::c10d {

// The memory and streams through which one group copies.
//
// Thread-safe.
class Staging {
 public:
  struct Route {
    Allocator memory;  // For the backend's side of a copy.
    Stream stream;     // That copies.
  };

  explicit Staging(const Backend& backend)
      : own_{backend.allocator(), backend.stream()} {}

  const Stream& backend_stream() const { return own_.stream; }

  // Whether the backend can use the bytes of `storage` where they are.
  bool Reaches(const Storage& storage) const {
    if (own_.stream.is_cpu() && storage.is_cpu()) return true;
    const Device device = storage.stream().device();
    return own_.stream.is_cpu() ? device.has_host_memory()
                                : device == own_.stream.device();
  }

  // A GPU's tensors get to a backend on the host through pinned memory.
  absl::StatusOr<Route> RouteFor(const Storage& storage);

 private:
  const Route own_;
  Mutex mutex_;
  std::map<int, Route> by_gpu_ ABSL_GUARDED_BY(mutex_);
};

// Holds the tensors of one operation, and the packed copies of those that the
// backend cannot use as they are.
//
// Thread-compatible.
class Buffers {
 public:
  // Returns the elements of `tensors`, which have one type, end to end.
  absl::StatusOr<Bytes> Add(absl::Span<const Tensor> tensors, bool reads,
                            bool writes, Staging& staging) {
    if (tensors.size() != 1 || !tensors[0].is_contiguous() ||
        !staging.Reaches(tensors[0].storage())) {
      return Pack(tensors, reads, writes, staging);
    }
    const Tensor& only = tensors[0];
    only.RecordStream(staging.backend_stream());
    Hold(only.storage());
    return Bytes(only.data<std::byte>(), only.nbytes());
  }

  void Hold(const Storage& storage) { held_.push_back(storage); }

  // These copy into the packed bytes, and out of them. Neither is done at
  // issue, when earlier operations may still be writing the tensors.
  Future<> Load() const {
    return copies_.empty() ? Future<>() : Copy(/*loads=*/true);
  }
  Future<> Store() const {
    return copies_.empty() ? Future<>() : Copy(/*loads=*/false);
  }

  void Clear() {
    held_.clear();
    copies_.clear();
  }

 private:
  struct Packing {
    Tensor original;
    Tensor packed;
    Stream stream;
    bool reads;
    bool writes;
  };

  absl::StatusOr<Bytes> Pack(absl::Span<const Tensor> tensors, bool reads,
                             bool writes, Staging& staging);
  Future<> Copy(bool loads) const;

  std::vector<Storage> held_;
  std::vector<Packing> copies_;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_STAGING_H_
