#include "tandem/autograd/ddp/collectives.h"

#include <functional>
#include <memory>
#include <numeric>
#include <utility>

#include "tandem/autograd/function.h"
#include "tandem/autograd/ops.h"
#include "tandem/autograd/ops/operation.h"

namespace tandem::autograd {
namespace {

using c10d::ProcessGroup;
// Issues a collective, waits for it, and returns its result.
using ForwardCollective =
    std::function<absl::StatusOr<Tensor>(const OpContext&)>;

// One call of a collective, as a Function. Every collective here is linear, so
// its derivative is another collective, and nothing needs to be saved. An error
// in the forward direction aborts the group.
class CollectiveFunction final : public Function {
 public:
  using Derivative = std::function<Variable(const Variable&)>;

  CollectiveFunction(const char* name, ProcessGroup group,
                     ForwardCollective forward, Derivative derivative)
      : name_(name),
        group_(std::move(group)),
        forward_(std::move(forward)),
        derivative_(std::move(derivative)) {}

  std::string_view name() const override { return name_; }
  bool has_second_derivative() const override { return true; }
  bool is_collective() const override { return true; }
  void OnSkipped(const absl::Status& error) override {
    group_.Abort(MessageOf(error));
  }

  absl::StatusOr<Variables> Forward(
      ForwardContext& context, absl::Span<const Variable> inputs) override {
    absl::StatusOr<Tensor> result = forward_(
        {context.stream, inputs[0].value().storage().allocator_for_results()});
    if (result.ok()) return Variables{Variable::Constant(*std::move(result))};
    OnSkipped(Annotate(result.status(), name_));
    return result.status();
  }

  absl::StatusOr<InputGradients> Backward(
      const BackwardContext& /*context*/,
      absl::Span<const Variable> gradients) const override {
    return InputGradients{derivative_(gradients[0])};
  }

 private:
  const char* const name_;
  const ProcessGroup group_;

  // Refers to the caller's arguments, so it is valid only during Forward.
  const ForwardCollective forward_;

  const Derivative derivative_;
};

// Runs `forward`, and records `derivative` as its backward step.
Variable CallCollective(const char* name, const ProcessGroup& group,
                        const Variable& x, ForwardCollective forward,
                        CollectiveFunction::Derivative derivative) {
  return Call(std::make_unique<CollectiveFunction>(
                  name, group, std::move(forward), std::move(derivative)),
              {x})[0];
}

// Fails if history would be recorded for a reduction other than the sum or the
// average. `records` is the caller's mode.records, which is always false by the
// time Forward runs.
absl::Status CheckHasDerivative(ReduceOp op, const Variable& x, bool records) {
  if (op == ReduceOp::kSum || op == ReduceOp::kAverage || !x.requires_grad() ||
      !records) {
    return absl::OkStatus();
  }
  return Unimplemented("the reduction %s has no derivative; Detach the operand",
                       NameOf(op));
}

// Checks `rows`, and converts it from rows of `x` to numbers of elements. If
// `rows` is empty, every rank has `each` rows.
absl::StatusOr<std::vector<int64_t>> ElementCounts(const ProcessGroup& group,
                                                   const Tensor& x, Rows rows,
                                                   int64_t each) {
  if (rows.empty()) rows.assign(group.size(), each);
  const int64_t width = std::reduce(x.shape().begin() + 1, x.shape().end(),
                                    int64_t{1}, std::multiplies());
  for (int64_t& count : rows) {
    if (std::ssize(rows) != group.size() || count < 0 || count > INT32_MAX ||
        __builtin_mul_overflow(count, width, &count)) {
      return InvalidArgument(
          "it needs a number of rows, from 0 to 2^31 - 1, for each of %d ranks",
          group.size());
    }
  }
  return rows;
}

// Returns the extent of the first dimension. Fails for a scalar.
absl::StatusOr<int64_t> CountRows(const Tensor& x) {
  if (x.ndim() == 0) return InvalidArgument("%s has no rows", x.Describe());
  return x.shape()[0];
}

// Returns the number of rows of `x` divided by the number of ranks. Fails if
// there is a remainder, unless `rows` gives the shares explicitly.
absl::StatusOr<int64_t> EqualShare(const ProcessGroup& group, const Tensor& x,
                                   const Rows& rows) {
  TANDEM_ASSIGN_OR_RETURN(const int64_t total, CountRows(x));
  if (!rows.empty() || total % group.size() == 0) return total / group.size();
  return InvalidArgument("the rows of %s do not divide among %d ranks",
                         x.Describe(), group.size());
}

// Returns an uninitialised tensor like `x`, but with `rows` rows.
absl::StatusOr<Tensor> NewWithRows(const OpContext& op_context, const Tensor& x,
                                   int64_t rows) {
  Dims shape(x.shape().begin(), x.shape().end());
  shape[0] = rows;
  return op_context.New(shape, x.dtype());
}

int64_t Total(const Rows& rows) {
  return std::reduce(rows.begin(), rows.end());
}

}  // namespace

Variable AllReduce(const ProcessGroup& group, const Variable& x, ReduceOp op) {
  const absl::Status derivative_status =
      CheckHasDerivative(op, x, internal::mode.records);
  const auto forward =
      [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
    TANDEM_RETURN_IF_ERROR(derivative_status);
    TANDEM_ASSIGN_OR_RETURN(Tensor result, op_context.Copy(x.value()));
    TANDEM_RETURN_IF_ERROR(
        group.AllReduce(result, op, op_context.stream).Wait());
    return result;
  };
  return CallCollective(
      "AllReduce", group, x, forward,
      [=](const Variable& gradient) { return AllReduce(group, gradient, op); });
}

Variable AllGather(const ProcessGroup& group, const Variable& x,
                   const Rows& rows) {
  const auto forward =
      [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
    const Tensor& part = x.value();
    TANDEM_ASSIGN_OR_RETURN(const int64_t own, CountRows(part));
    TANDEM_ASSIGN_OR_RETURN(const auto counts,
                            ElementCounts(group, part, rows, own));
    TANDEM_ASSIGN_OR_RETURN(
        Tensor whole,
        NewWithRows(op_context, part,
                    rows.empty() ? own * group.size() : Total(rows)));
    TANDEM_RETURN_IF_ERROR(
        (rows.empty() ? group.AllGather(part, whole, op_context.stream)
                      : group.AllGather(part, whole, counts, op_context.stream))
            .Wait());
    return whole;
  };
  return CallCollective("AllGather", group, x, forward,
                        [=](const Variable& gradient) {
                          return ReduceScatter(group, gradient, rows);
                        });
}

Variable ReduceScatter(const ProcessGroup& group, const Variable& x,
                       ReduceOp op) {
  return ReduceScatter(group, x, Rows(), op);
}

Variable ReduceScatter(const ProcessGroup& group, const Variable& x,
                       const Rows& rows, ReduceOp op) {
  const absl::Status derivative_status =
      CheckHasDerivative(op, x, internal::mode.records);
  const auto forward =
      [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
    TANDEM_RETURN_IF_ERROR(derivative_status);
    const Tensor& whole = x.value();
    TANDEM_ASSIGN_OR_RETURN(const int64_t share,
                            EqualShare(group, whole, rows));
    TANDEM_ASSIGN_OR_RETURN(const auto counts,
                            ElementCounts(group, whole, rows, share));
    TANDEM_ASSIGN_OR_RETURN(
        Tensor part, NewWithRows(op_context, whole,
                                 rows.empty() ? share : rows[group.rank()]));
    TANDEM_RETURN_IF_ERROR(
        (rows.empty()
             ? group.ReduceScatter(whole, part, op, op_context.stream)
             : group.ReduceScatter(whole, part, counts, op, op_context.stream))
            .Wait());
    return part;
  };
  return CallCollective(
      "ReduceScatter", group, x, forward, [=](const Variable& gradient) {
        const Variable whole = AllGather(group, gradient, rows);
        return op == ReduceOp::kAverage ? whole / group.size() : whole;
      });
}

Variable AllToAll(const ProcessGroup& group, const Variable& x,
                  const Rows& sent, const Rows& received) {
  const auto forward =
      [&](const OpContext& op_context) -> absl::StatusOr<Tensor> {
    if (sent.empty() != received.empty()) {
      return InvalidArgument(
          "give the rows that are sent and those received, or neither");
    }
    const Tensor& input = x.value();
    TANDEM_ASSIGN_OR_RETURN(const int64_t share,
                            EqualShare(group, input, sent));
    TANDEM_ASSIGN_OR_RETURN(const auto out,
                            ElementCounts(group, input, sent, share));
    TANDEM_ASSIGN_OR_RETURN(const auto in,
                            ElementCounts(group, input, received, share));
    TANDEM_ASSIGN_OR_RETURN(
        Tensor output,
        NewWithRows(op_context, input,
                    sent.empty() ? input.shape()[0] : Total(received)));
    TANDEM_RETURN_IF_ERROR(
        (sent.empty()
             ? group.AllToAll(input, output, op_context.stream)
             : group.AllToAll(input, output, out, in, op_context.stream))
            .Wait());
    return output;
  };
  return CallCollective("AllToAll", group, x, forward,
                        [=](const Variable& gradient) {
                          return AllToAll(group, gradient, received, sent);
                        });
}

}  // namespace tandem::autograd
