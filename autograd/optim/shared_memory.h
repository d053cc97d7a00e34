// Finds the memory that an optimizer's parameters share with each other, and
// with their gradients.

#ifndef TANDEM_AUTOGRAD_OPTIM_SHARED_MEMORY_H_
#define TANDEM_AUTOGRAD_OPTIM_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/autograd/variable.h"

namespace tandem::autograd::internal {

// What one optimizer knows of the memory that its steps write. It rewrites the
// gradients of a step so that updating the parameters one by one is right:
//
// - Parameters that are the very same view are tied. The first gets the sum of
//   their gradients, and the others get none.
// - A gradient that may lie in written memory is replaced by a copy.
//
// Immutable.
class SharedMemory {
 public:
  using Gradients = std::vector<std::optional<Tensor>>;

  // With `decays_weights`, fails if two parameters overlap without being the
  // same view, since the result would depend on their order. Without it, the
  // updates add up, and if they are also linear, no parameters need be tied.
  static absl::StatusOr<SharedMemory> Find(
      const Variables& parameters, absl::Span<const std::vector<Tensor>> states,
      bool is_linear, bool decays_weights);

  // Returns the gradients to apply in place of `gradients`, or nullopt if those
  // will do. It writes to none of them.
  absl::StatusOr<std::optional<Gradients>> Separate(
      absl::Span<const std::optional<Tensor>> gradients) const;

 private:
  // The addresses from `begin` up to, but not including, `end`.
  struct Range {
    static Range Of(const Tensor& tensor);

    uintptr_t begin;
    uintptr_t end;
  };

  // Returns whether the footprint of `gradient` meets any of `written_`.
  bool MayBeWritten(const std::optional<Tensor>& gradient) const;

  // The index of each parameter that is tied to an earlier one, paired with the
  // index of the first such parameter.
  std::vector<std::pair<size_t, size_t>> ties_;

  // Covers the parameters and their state. Disjoint, and in ascending order.
  std::vector<Range> written_;
};

}  // namespace tandem::autograd::internal

#endif  // TANDEM_AUTOGRAD_OPTIM_SHARED_MEMORY_H_
