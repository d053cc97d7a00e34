// How a differentiable operation on Variables is written.
//
// A derivative is itself made of operations on Variables. So it records history
// when a pass creates a graph, and every operation has derivatives of any
// order.

#ifndef TANDEM_AUTOGRAD_OPS_OPERATION_H_
#define TANDEM_AUTOGRAD_OPS_OPERATION_H_

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/graph/saved.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/autograd/scopes.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

// Accepts float32 and float64.
absl::Status CheckReal(const Tensor& tensor);

// Accepts what can be the gradient of `value`.
absl::Status CheckGradient(const Variable& gradient, const Tensor& value);

// Turns a dimension that may count from the end into one that does not.
absl::StatusOr<int> ResolveDim(const Tensor& tensor, int dim);

// The shape to which NumPy's rules stretch both, if there is one.
std::optional<Dims> BroadcastShapes(absl::Span<const int64_t> a,
                                    absl::Span<const int64_t> b);

inline Dims ShapeOf(const Variable& x) {
  return {x.shape().begin(), x.shape().end()};
}

// Where an operation goes whose first operand is `tensor`.
Stream StreamFor(const Tensor& tensor);

// While in scope, this thread's operations are part of that backward step.
class BackwardScope {
 public:
  BackwardScope(const engine::Step& step, const engine::Node& node)
      : mode_(internal::mode, {.records = step.pass().options().create_graph,
                               .stream = &node.stream()}) {}

 private:
  internal::Override<internal::Mode> mode_;
};

// The node of an Operation.
template <typename Derivative, size_t kSaved>
class DerivativeNode final : public engine::Node {
 public:
  template <typename... Saved>
  DerivativeNode(const char* name, bool is_view, engine::Edges&& edges,
                 const Stream& stream, Derivative&& derivative,
                 Saved&&... saved)
      : Node(std::move(edges), 1, stream),
        name_(name),
        saved_{std::forward<Saved>(saved)...},
        derivative_(std::move(derivative)),
        is_view_(is_view) {}

  std::string_view name() const override { return name_; }

 private:
  absl::Status Apply(engine::Step& step) override {
    const BackwardScope scope(step, *this);
    return std::apply(
        [&](const auto&... saved) { return Derive(step, saved.Load(this)...); },
        saved_);
  }

  template <typename... Loaded>
  absl::Status Derive(engine::Step& step, const Loaded&... loaded) const {
    const Variable gradient =
        Variable::FromGradient(std::move(step.results()[0]));
    for (size_t i = 0; i < edges().size(); ++i) {
      if (!step.Needs(i)) continue;
      Variable derived =
          (*derivative_)(static_cast<int>(i), gradient, loaded...);
      TANDEM_RETURN_IF_ERROR(derived.status());
      step.operands()[i] = std::move(derived).ToGradient();
    }
    return absl::OkStatus();
  }

  void ReleaseSaved() override {
    saved_ = {};
    derivative_.reset();
  }
  bool IsReusable() const override { return is_view_; }

  const char* const name_;
  std::array<internal::Saved, kSaved> saved_;
  std::optional<Derivative> derivative_;
  const bool is_view_;
};

// One call of an operation. It checks the operands, passes on their errors,
// orders them on its stream, and records history if any needs a gradient.
class Operation {
 public:
  // Among the values to save, it stands for the result.
  struct Result {};

  // The operands must be float32 or float64, and of one type and device.
  Operation(const char* name, absl::Span<const Variable* const> operands);

  bool ok() const { return status_.ok(); }

  // The result of a call that has failed: by `error`, if it is ok() so far.
  Variable Fail(const absl::Status& error = {}) const;

  // `forward(const OpContext&)` returns a StatusOr<Tensor>, and `derivative(int
  // operand, const Variable& gradient, const Variable&... saved)` that
  // operand's gradient. Each of `saves` is a Result or a Variable*; null saves
  // nothing.
  template <typename Forward, typename Derivative, typename... Saves>
  Variable Run(Forward forward, Derivative derivative, Saves... saves) const {
    if (!ok()) return Fail();
    absl::StatusOr<Tensor> result = forward(op_context_);
    if (!result.ok()) return Fail(result.status());
    engine::Edge edge;
    if (is_tracked_) {
      edge.node = MakeRef<DerivativeNode<Derivative, sizeof...(Saves)>>(
          name_, is_view_, OperandEdges(), op_context_.stream,
          std::move(derivative), Save(saves, *result)...);
    }
    return Finish(*std::move(result), std::move(edge));
  }

  // For an operation that only looks at its operand's elements in another way.
  template <typename Forward, typename Derivative>
  Variable View(Forward forward, Derivative derivative) {
    is_view_ = true;
    return Run(std::move(forward), std::move(derivative));
  }

 private:
  static internal::Saved Save(Result /*tag*/, const Tensor& result) {
    return internal::Saved::Result(result, 0);
  }
  static internal::Saved Save(const Variable* operand,
                              const Tensor& /*result*/) {
    return operand != nullptr ? internal::Saved::Operand(*operand)
                              : internal::Saved();
  }

  absl::Status Check() const;
  engine::Edges OperandEdges() const;
  Variable Finish(Tensor&& value, engine::Edge&& edge) const;

  const char* const name_;
  const absl::InlinedVector<const Variable*, 2> operands_;
  absl::Status status_;
  OpContext op_context_;
  bool is_tracked_ = false;
  bool is_view_ = false;
};

// A Variable with `error`. Its history leads on to `operands`, so that Backward
// can tell their parameters of the failure.
Variable FailedFrom(absl::Status error, engine::Edges operands);

// Under NanCheckScope, whether the result of `name` holds a NaN.
absl::Status CheckNoNan(std::string_view name, const Tensor& result,
                        absl::Span<const Variable* const> operands);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_OPERATION_H_
