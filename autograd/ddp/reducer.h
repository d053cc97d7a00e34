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
  // A bucket takes no more gradients once it has this many bytes. Smaller
  // buckets start sooner; larger ones need fewer collectives. All ranks use
  // rank 0's value.
  size_t bucket_bytes = size_t{4} << 20;

  // If set, averages each bucket in place of a plain allreduce. Every rank must
  // give the same hook.
  CommunicationHook hook;

  // The parameters' names, for error messages. Optional.
  std::vector<std::string> names;

  // The buckets' memory, in place of the group's. On one host, ranks reduce the
  // group's memory in place, which saves a copy; but the peers' pages that a
  // rank touches then count in its resident size too. Other memory avoids that.
  std::optional<Allocator> allocator;
};

// Averages gradients over the ranks of a group while later ones are still being
// computed. It works with gradients from any source; DataParallel connects it
// to Variables.
//
// The gradients are views of a few large buckets in the group's memory, where
// they are reduced in place. A bucket's reduction starts once all its gradients
// are ready and every earlier bucket has started, so ranks that finish their
// gradients in different orders still issue the same collectives. In the first
// step the buckets are filled from the last parameter to the first. After that
// they follow the order in which rank 0's gradients became ready.
//
// In a step, call Add for each gradient or write its view, and then call
// MarkReady for it. End the step with Finish. Any other collective on the group
// during a step must come at the same point on every rank, or Finish fails;
// with a hook, issue none. Any error other than a wrong argument permanently
// fails the group and the reducer.
//
// Thread-safe, but no call may overlap Finish or Join.
class Reducer {
 public:
  // Creates a reducer with one gradient for each of `parameters`, which must be
  // floating-point. Every rank of `group` must call it. Only the parameters'
  // shapes, types and devices matter; if the ranks differ in those, all get
  // FailedPrecondition.
  static absl::StatusOr<std::unique_ptr<Reducer>> Create(
      const c10d::ProcessGroup& group, absl::Span<const Tensor> parameters,
      const ReducerOptions& options = {});

  virtual ~Reducer() = default;

  // Returns the part of a bucket that holds gradient `index`, or an empty
  // tensor if there is no such index. The view is ready on the stream of its
  // memory. Ask again after each Finish, which may move it.
  virtual Tensor view(size_t index) const = 0;

  // Returns view(index), and orders `stream` after the work queued on the
  // view's own stream, so that `stream` may write it.
  Tensor view(size_t index, const Stream& stream) const;

  // Returns view(index), or nullopt if no rank has produced this gradient since
  // it was last cleared.
  virtual std::optional<Tensor> gradient(size_t index) const = 0;

  // Drops gradient `index`, so that the next Add sets it. Does nothing if the
  // gradient has been marked ready in this step.
  virtual void Clear(size_t index) = 0;

  // Adds `gradient` to gradient `index`, or sets that if it was cleared. If the
  // reduction of its bucket has already started, the addition is late: Finish
  // averages it with a collective of its own.
  //
  // `gradient` may overlap the view, and is then read first. It must not lie in
  // a bucket whose reduction has started.
  virtual absl::Status Add(size_t index, const Tensor& gradient) = 0;

  // Declares that the view holds this rank's gradient once the work queued so
  // far on `stream` is done, and starts the buckets that this completes. From
  // then until Finish, only Add may touch the view.
  virtual absl::Status MarkReady(size_t index, const Stream& stream) = 0;
  absl::Status MarkReady(size_t index) { return MarkReady(index, Stream()); }

  // Blocks until every gradient holds its average, and begins a new step. A
  // gradient that was neither added to nor marked ready in this step counts as
  // zeros. If that is so on every rank, the gradient is cleared.
  virtual absl::Status Finish() = 0;

  // Takes part in the other ranks' steps, contributing nothing, until all ranks
  // have called Join. Call it when this rank has run out of inputs. Those steps
  // average over the ranks that have not joined. Clears the gradients.
  //
  // Returns the lowest of the ranks that made the most steps, or nullopt if all
  // made equally many.
  virtual absl::StatusOr<std::optional<int>> Join() = 0;

  // Abandons the current step and fails the group, since the peers would
  // otherwise wait for this step or pair it with this rank's next one.
  virtual void Abort(const absl::Status& cause) = 0;

  // Returns the indices of the gradients in each bucket.
  virtual std::vector<std::vector<size_t>> buckets() const = 0;
};

}  // namespace tandem::autograd::ddp

#endif  // TANDEM_AUTOGRAD_DDP_REDUCER_H_
