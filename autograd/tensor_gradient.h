#ifndef TANDEM_AUTOGRAD_TENSOR_GRADIENT_H_
#define TANDEM_AUTOGRAD_TENSOR_GRADIENT_H_

#include <utility>

#include "absl/status/statusor.h"
#include "tandem/autograd/engine/node.h"
#include "tandem/autograd/math.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor.h"

namespace tandem::autograd {

// The gradient that flows between the nodes of Variables. It has the shape and
// type of the value that it belongs to.
class TensorGradient final : public engine::Gradient {
 public:
  explicit TensorGradient(Tensor tensor) : tensor_(std::move(tensor)) {}

  static const TensorGradient& From(const engine::Gradient& gradient) {
    return static_cast<const TensorGradient&>(gradient);
  }

  const Tensor& tensor() const { return tensor_; }

  // Whether the holder may write the elements, since no one else can see them.
  bool IsWritable() const {
    return IsUnique() && tensor_.storage().is_unique() &&
           tensor_.is_contiguous();
  }

  absl::StatusOr<Ref<engine::Gradient>> Plus(
      const engine::Gradient& other) override {
    if (IsWritable()) {
      math::AddScaled(1, From(other).tensor_, tensor_);
      return Ref<engine::Gradient>::Share(this);
    }
    TANDEM_ASSIGN_OR_RETURN(Tensor sum,
                            math::Add(tensor_, From(other).tensor_));
    return Ref<engine::Gradient>(MakeRef<TensorGradient>(std::move(sum)));
  }

 private:
  Tensor tensor_;
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_TENSOR_GRADIENT_H_
