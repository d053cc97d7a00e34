#ifndef TANDEM_AUTOGRAD_DDP_REDUCER_H_
#define TANDEM_AUTOGRAD_DDP_REDUCER_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/ddp/hooks.h"  // IWYU pragma: export
#include "tandem/c10d/process_group.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd::ddp {

struct ReducerOptions {
  // A bucket is closed once it has this many bytes. Smaller buckets start
  // sooner; larger ones need fewer collectives. Rank 0's holds.
  size_t bucket_bytes = size_t{4} << 20;

  // In place of a plain allreduce. Every rank needs the same.
  CommunicationHook hook;

  // Of the parameters, for errors.
  std::vector<std::string> names;
};

// Averages gradients over the ranks of a group while they are still being
// computed. It does not care what computes them.
//
// Gradients are views of a few large buckets in the group's memory, where they
// are reduced in place. Buckets are started strictly in order, so that ranks
// which finish gradients in different orders still agree. They are first filled
// from the last parameter to the first, and after one step in the order that
// rank 0 saw.
//
// In a step, Add each gradient or write its view, and MarkReady it; then call
// Finish. Whatever else is issued on the group meanwhile must come at the same
// point on every rank, or Finish fails; with a hook, issue nothing. Any error
// but a wrong argument fails the group, and the reducer, for good.
//
// Thread-safe, but no call may overlap Finish or Join.
class Reducer {
 public:
  // A collective call. Only the shapes, floating-point types and devices of
  // `parameters` matter; ranks that differ in them all get FailedPrecondition.
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(
      const c10d::ProcessGroup& group, absl::Span<const Tensor> parameters,
      const ReducerOptions& options = {});

  virtual ~Reducer() = default;

  // Where a gradient lies until the next Finish has returned, ready on the
  // stream of that memory. Empty if there is no such index.
  virtual Tensor view(size_t index) const = 0;

  // The same, with `stream` ordered after what is queued there, so that it may
  // write.
  Tensor view(size_t index, const Stream& stream) const;

  // That, unless no rank has given it anything since it was last cleared.
  virtual std::optional<Tensor> gradient(size_t index) const = 0;
  virtual void Clear(size_t index) = 0;

  // Adds to a gradient, or sets one that was cleared. If its bucket has left,
  // Finish reduces this part by itself.
  virtual absl::Status Add(size_t index, const Tensor& gradient) = 0;

  // Says that the view holds this rank's gradient, once `stream` has passed
  // this point. From now until Finish, only Add may touch it.
  virtual absl::Status MarkReady(size_t index, const Stream& stream) = 0;
  absl::Status MarkReady(size_t index) { return MarkReady(index, Stream()); }

  // Waits until every gradient holds its average, and starts a new step. One
  // that was neither added to nor marked counts as zeros, and is cleared if
  // that is so on every rank.
  virtual absl::Status Finish() = 0;

  // For a rank that has run out of inputs: answers the others' steps until all
  // have called this. Their averages are over the ranks that have not. It
  // clears the gradients. Returns the lowest of the ranks that made the most
  // steps, or nothing if all made equally many.
  virtual absl::StatusOr<std::optional<int>> Join() = 0;

  // Gives up this step. The peers would wait for it, or pair it with the next,
  // so this fails the group.
  virtual void Abort(const absl::Status& cause) = 0;

  // The indices of the gradients in each bucket.
  virtual std::vector<std::vector<size_t>> buckets() const = 0;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_H_
