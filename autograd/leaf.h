#ifndef TANDEM_AUTOGRAD_LEAF_H_
#define TANDEM_AUTOGRAD_LEAF_H_

#include <memory>
#include <optional>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/core/mutex.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// The node at which a parameter's gradient ends, and is kept.
//
// Thread-safe.
class Leaf final : public engine::Node {
 public:
  // Someone who keeps the gradient in memory of their own, and acts on it
  // there.
  struct Binding {
    Tensor buffer;  // Of the parameter's shape and type.
    // Runs once a pass has added to the gradient, under no lock.
    absl::AnyInvocable<absl::Status(engine::Pass&) const> on_accumulated;
  };

  std::string_view name() const override { return "Parameter"; }
  absl::Status Apply(engine::Pass& pass,
                     absl::Span<Ref<engine::Gradient>> results,
                     absl::Span<Ref<engine::Gradient>> operands) override;

  std::optional<Tensor> grad();
  void Clear();

  // Holds for as long as the caller keeps `binding`. A leaf has one at most.
  absl::Status Bind(const std::shared_ptr<const Binding>& binding);

  // Makes a bound gradient zero, if there is none.
  void EnsureGrad();

 private:
  Mutex mutex_;
  std::optional<Tensor> grad_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<const Binding> binding_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_LEAF_H_
