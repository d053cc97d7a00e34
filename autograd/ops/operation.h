// The framework in which Tandem's differentiable operations are written. (Code
// outside Tandem uses autograd/fused.h or autograd/function.h instead.)
//
// An operation is a free function that gives Operation::Run a forward
// computation on tensors, a derivative on Variables, and the values to save:
//
//   Variable Square(const Variable& x) {
//     return Operation("Square", {&x})
//         .Run(
//             [&](const OpContext& op_context) {
//               const auto square = [](auto v) { return v * v; };
//               return Map(op_context, square, x.value());
//             },
//             [](int /*operand*/, const Variable& gradient,
//                const Variable& saved_x) { return gradient * saved_x * 2; },
//             &x);
//   }
//
// The forward computation runs at once, so it may capture by reference. The
// derivative runs during a backward pass, so it must capture by value. It must
// get Variables only through the saved values, which are checked for changes in
// place, freed after the pass and recomputed under Checkpoint.
//
// A derivative is itself made of operations on Variables. It therefore records
// history when a pass creates a graph, which gives every operation derivatives
// of any order. If that would take several passes over memory, the derivative
// uses FusedMap of elementwise.h, or the operation is a FusedOp.
//
// To add an operation:
// - Declare it in autograd/nn.h. A new name in ops.h could make a call in a
//   user's program ambiguous, through argument-dependent lookup.
// - Define it in a file of the folder nn. elementwise.h has Map.
// - Add its cases to nn/layers_test.cc. The operations of ops.h have theirs in
//   ops_test.cc, which checks first and second derivatives numerically, and in
//   special_values_test.cc, which checks zeros, subnormals, huge values,
//   infinities and NaN.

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
#include "tandem/autograd/graph/saved_value.h"
#include "tandem/autograd/ops/op_context.h"
#include "tandem/autograd/scopes.h"
#include "tandem/autograd/variable.h"
#include "tandem/core/status.h"

namespace tandem::autograd {

// Fails unless `tensor` is float32 or float64.
absl::Status CheckDifferentiableType(const Tensor& tensor);

// Fails if `gradient` carries an error, or differs from `value` in shape, type
// or device.
absl::Status CheckGradient(const Variable& gradient, const Tensor& value);

// Returns `dim` as an index from 0, where a negative one counts from the end.
// Fails if `tensor` has no such dimension.
absl::StatusOr<int> ResolveDim(const Tensor& tensor, int dim);

// Returns the shape to which NumPy's rules broadcast both `a` and `b`, or
// nullopt if there is none.
std::optional<Dims> BroadcastShapes(absl::Span<const int64_t> a,
                                    absl::Span<const int64_t> b);

// Returns a copy of the shape of `x`, which a derivative can capture.
inline Dims ShapeOf(const Variable& x) {
  return {x.shape().begin(), x.shape().end()};
}

// Returns the address of each of `operands`, for an Operation.
inline absl::InlinedVector<const Variable*, 4> AddressesOf(
    absl::Span<const Variable> operands) {
  absl::InlinedVector<const Variable*, 4> addresses;
  for (const Variable& operand : operands) addresses.push_back(&operand);
  return addresses;
}

// Returns the stream for an operation whose first operand is `tensor`: that of
// the thread's StreamScope if it is on the same device, or else the tensor's
// own.
Stream StreamFor(const Tensor& tensor);

// Sets up the calling thread for the backward step of `node`. While it is in
// scope, operations run on the node's stream, and record history only if the
// pass creates a graph. The thread's own scopes and checkpoint do not apply.
class BackwardScope {
 public:
  BackwardScope(const engine::Step& step, const engine::Node& node)
      : mode_(internal::mode, {.records = step.pass().options().create_graph,
                               .stream = &node.stream()}) {}

 private:
  internal::Override<internal::Mode> mode_;
};

// The node that Operation::Run records. It holds the derivative and the saved
// values, and calls the derivative once for each operand that needs a gradient.
template <typename Derivative, size_t kNumSaved>
class DerivativeNode final : public engine::Node {
 public:
  template <typename... Values>
  DerivativeNode(const char* name, bool is_view, engine::Edges&& edges,
                 const Stream& stream, Derivative&& derivative,
                 Values&&... saved)
      : Node(std::move(edges), 1, stream),
        name_(name),
        saved_{std::forward<Values>(saved)...},
        derivative_(std::move(derivative)),
        is_view_(is_view) {}

  std::string_view name() const override { return name_; }

 private:
  absl::Status Apply(engine::Step& step) override {
    const BackwardScope scope(step, *this);
    return std::apply(
        [&](const auto&... saved) {
          return ComputeOperandGradients(step, saved.Load(this)...);
        },
        saved_);
  }

  // Fills in step.operands(). `loaded` are the saved values. One that could not
  // be loaded carries an error, which fails the step only if the derivative
  // uses it.
  template <typename... Loaded>
  absl::Status ComputeOperandGradients(engine::Step& step,
                                       const Loaded&... loaded) const {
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
  std::array<internal::SavedValue, kNumSaved> saved_;
  std::optional<Derivative> derivative_;
  const bool is_view_;
};

// One call of an operation. It checks the operands and passes on their errors,
// chooses the stream and allocator, makes the operands ready on that stream,
// and records history if any operand needs a gradient.
//
// An Operation points to its operands, so it must not outlive them. An
// operation that is composed of others makes one only for ok() and Fail, so
// that errors bear its own name.
class Operation {
 public:
  // In the `saves` of Run, stands for the operation's result.
  struct Result {};

  // Checks that the operands, of which there must be at least one, carry no
  // error, are float32 or float64, and have one type and device. `name` must
  // outlive the graph, as a string literal does.
  Operation(const char* name, absl::Span<const Variable* const> operands);

  // Returns whether the operands passed the constructor's checks.
  bool ok() const { return status_.ok(); }

  // Returns the result of a failed call. It carries the operands' first error,
  // or else the constructor's, or else `error`, prefixed with the operation's
  // name.
  Variable Fail(const absl::Status& error = {}) const;

  // Computes the result and records its history, or returns Fail() if the
  // operands or `forward` failed.
  //
  // `forward(const OpContext&)` returns the result as a StatusOr<Tensor>.
  //
  // `derivative(int operand, const Variable& gradient, const Variable&...
  // saved)` returns the gradient of that operand, given the result's. It
  // receives one `saved` for each of `saves`.
  //
  // Each of `saves` is a Result or a const Variable*. A null pointer saves
  // nothing, and the derivative must not use that argument.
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
    return MakeResult(*std::move(result), std::move(edge));
  }

  // Does what Run does, for an operation whose result shares its operand's
  // memory. Such a node saves nothing, so passes can run it repeatedly without
  // keep_graph.
  template <typename Forward, typename Derivative>
  Variable View(Forward forward, Derivative derivative) {
    is_view_ = true;
    return Run(std::move(forward), std::move(derivative));
  }

  // Does what Run does, for an operation with a node of its own kind.
  // `make_node(engine::Edges, const Stream&)` returns that node, and is called
  // only if history is recorded.
  template <typename Forward, typename MakeNode>
  Variable RunWithNode(Forward forward, MakeNode make_node) const {
    if (!ok()) return Fail();
    absl::StatusOr<Tensor> result = forward(op_context_);
    if (!result.ok()) return Fail(result.status());
    engine::Edge edge;
    if (is_tracked_) edge.node = make_node(OperandEdges(), op_context_.stream);
    return MakeResult(*std::move(result), std::move(edge));
  }

  // Does what Run does, but takes the history from the Variable that
  // `equivalent()` returns, which must be the same function of the operands.
  // Calls `equivalent` only if history is recorded.
  template <typename Forward, typename Equivalent>
  Variable RunWithHistoryOf(Forward forward, Equivalent equivalent) const {
    if (!ok()) return Fail();
    absl::StatusOr<Tensor> result = forward(op_context_);
    if (!result.ok()) return Fail(result.status());
    engine::Edge edge;
    if (is_tracked_) {
      Variable composed = equivalent();
      if (!composed.status().ok()) return composed;
      edge = composed.edge();
    }
    return MakeResult(*std::move(result), std::move(edge));
  }

 private:
  // The overloads of Save turn one of Run's `saves` into a SavedValue.
  static internal::SavedValue Save(Result /*tag*/, const Tensor& result) {
    return internal::SavedValue::Result(result, 0);
  }
  static internal::SavedValue Save(const Variable* operand,
                                   const Tensor& /*result*/) {
    return operand != nullptr ? internal::SavedValue::Operand(*operand)
                              : internal::SavedValue();
  }

  // Returns the first reason why the operands are not acceptable.
  absl::Status CheckOperands() const;

  engine::Edges OperandEdges() const;

  // Wraps `value` and its history in a Variable, after the check of a
  // NanCheckScope.
  Variable MakeResult(Tensor&& value, engine::Edge&& edge) const;

  const char* const name_;
  const absl::InlinedVector<const Variable*, 2> operands_;
  absl::Status status_;
  OpContext op_context_;
  bool is_tracked_ = false;  // Whether this call records history.
  bool is_view_ = false;
};

// Returns a Variable that carries the first error of `operands`, or `error` if
// they have none. Its history still leads to `operands`, so that Backward can
// tell their parameters of the failure, and through them any data-parallel
// peers.
Variable FailedWithHistory(absl::Status error,
                           absl::Span<const Variable* const> operands);

// Fails with OutOfRange if `result`, of the operation `name`, holds a NaN. The
// message says whether an operand already had one. For NanCheckScope.
absl::Status CheckNoNan(std::string_view name, const Tensor& result,
                        absl::Span<const Variable* const> operands);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_OPERATION_H_
