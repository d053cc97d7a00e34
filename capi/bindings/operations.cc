// The functions of the C ABI that issue operations on a group. Those on arrays
// only fill in the general form, which is tandem_issue or tandem_issue_batch.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "tandem/capi/bindings/boundary.h"
#include "tandem/core/tensor.h"

namespace tandem::capi {
namespace {

using c10d::OpKind;
using Tensors = absl::InlinedVector<Tensor, 1>;

// The C constants have the values of the C++ enumerators, in the same order.
static_assert(TANDEM_BOOL == static_cast<int>(DType::kBool));
static_assert(TANDEM_BIT_XOR == static_cast<int>(ReduceOp::kBitXor));
static_assert(TANDEM_REFUSED == static_cast<int>(OpKind::kRefused));
static_assert(TANDEM_ANY_RANK == c10d::kAnyRank);

c10d::ProcessGroup::MaybeStream ToStream(const tandem_stream* stream) {
  return stream != nullptr ? std::optional(stream->stream) : std::nullopt;
}

// Returns a Tensor that borrows the memory of `view`, which is on the device of
// `stream`.
absl::StatusOr<Tensor> ToTensor(const tandem_tensor& view,
                                const tandem_stream* stream) {
  if (view.ndim < 0) return InvalidArgument("ndim is %d", view.ndim);
  TANDEM_RETURN_IF_ERROR(CheckNotNull({{view.shape, "shape", view.ndim > 0}}));
  const auto ndim = static_cast<size_t>(view.ndim);
  const absl::Span<const int64_t> shape(view.shape, ndim);
  const absl::Span<const int64_t> strides(view.strides,
                                          view.strides != nullptr ? ndim : 0);
  const auto dtype = static_cast<DType>(view.dtype);
  TANDEM_ASSIGN_OR_RETURN(const Footprint footprint,
                          FootprintOf(shape, strides, dtype));
  if (view.data == nullptr && footprint.bytes > 0) {
    return InvalidArgument("the data of %s%s is NULL", NameOf(dtype),
                           ShapeToString(shape));
  }
  void* const start =
      static_cast<std::byte*>(view.data) - footprint.bytes_before;
  Storage storage = stream != nullptr
                        ? Storage::Wrap(
                              start, footprint.bytes, [] {}, stream->stream)
                        : Storage::Borrow(start, footprint.bytes);
  return Tensor::View(std::move(storage), shape, strides,
                      footprint.bytes_before, dtype);
}

// Appends the `count` tensors in `views` to `tensors`.
absl::Status AddTensors(const tandem_tensor* views, size_t count,
                        const tandem_stream* stream, Tensors& tensors) {
  if (views == nullptr && count > 0) {
    return InvalidArgument("a list of %d tensors is NULL", count);
  }
  for (const tandem_tensor& view : absl::MakeSpan(views, count)) {
    TANDEM_ASSIGN_OR_RETURN(Tensor tensor, ToTensor(view, stream));
    tensors.push_back(std::move(tensor));
  }
  return absl::OkStatus();
}

// Issues `given` on `group`. An error means that the group has not seen it.
absl::StatusOr<Future<>> IssueCollective(const c10d::ProcessGroup& group,
                                         const tandem_collective* given) {
  TANDEM_RETURN_IF_ERROR(CheckNotNull({{given, "collective"}}));
  TANDEM_ASSIGN_OR_RETURN(const tandem_collective call,
                          ReadStruct(given, "tandem_collective"));
  if (call.kind < TANDEM_BARRIER || call.kind > TANDEM_REFUSED) {
    return InvalidArgument("there is no kind of collective %d", call.kind);
  }
  if (!std::in_range<int>(call.root)) {
    return InvalidArgument("root %d is not a rank", call.root);
  }
  Tensors input;
  Tensors output;
  TANDEM_RETURN_IF_ERROR(
      AddTensors(call.inputs, call.num_inputs, call.stream, input));
  TANDEM_RETURN_IF_ERROR(
      AddTensors(call.outputs, call.num_outputs, call.stream, output));
  const auto by_rank = [&](const int64_t* counts) {
    return absl::MakeConstSpan(counts, counts != nullptr ? group.size() : 0);
  };
  return group.Issue(
      {.kind = static_cast<OpKind>(call.kind),
       .input = input,
       .output = output,
       .input_counts = by_rank(call.input_counts),
       .output_counts = by_rank(call.output_counts),
       .root = static_cast<int>(call.root),
       .op = static_cast<ReduceOp>(call.op),
       .timeout = call.timeout != 0 ? std::optional(ToDuration(call.timeout))
                                    : std::nullopt},
      ToStream(call.stream));
}

// Issues one send or receive.
absl::StatusOr<tandem_future> IssueTransfer(const c10d::ProcessGroup& group,
                                            const tandem_transfer& transfer,
                                            const tandem_stream* stream) {
  TANDEM_ASSIGN_OR_RETURN(const Tensor tensor,
                          ToTensor(transfer.tensor, stream));
  if (transfer.sends != 0) {
    return tandem_future{
        group.Send(tensor, transfer.peer, transfer.tag, ToStream(stream))};
  }
  auto sender = std::make_shared<int>(transfer.peer);
  if (transfer.peer != TANDEM_ANY_RANK) {
    return tandem_future{
        group.Recv(tensor, transfer.peer, transfer.tag, ToStream(stream)),
        std::move(sender)};
  }
  Future<> future =
      group.RecvFromAny(tensor, sender.get(), transfer.tag, ToStream(stream));
  // Keep `sender` alive for the group to write, even if the handle is released.
  future.OnReady([sender](const absl::Status& /*status*/) {});
  return tandem_future{std::move(future), std::move(sender)};
}

// Issues any number of sends and receives, as one operation.
absl::StatusOr<tandem_future> IssueBatch(const c10d::ProcessGroup& group,
                                         const tandem_batch* given) {
  TANDEM_RETURN_IF_ERROR(CheckNotNull({{given, "batch"}}));
  TANDEM_ASSIGN_OR_RETURN(const tandem_batch batch,
                          ReadStruct(given, "tandem_batch"));
  TANDEM_RETURN_IF_ERROR(
      CheckNotNull({{batch.transfers, "transfers", batch.num_transfers > 0}}));
  const absl::Span<const tandem_transfer> transfers(batch.transfers,
                                                    batch.num_transfers);
  const tandem_stream* const stream = batch.stream;
  for (const tandem_transfer& transfer : transfers) {
    if (transfer.reserved != 0) return InvalidArgument("`reserved` is not 0");
  }
  if (transfers.size() == 1) return IssueTransfer(group, transfers[0], stream);
  std::vector<c10d::PeerOp> operations;
  operations.reserve(transfers.size());
  for (const tandem_transfer& transfer : transfers) {
    TANDEM_ASSIGN_OR_RETURN(Tensor tensor, ToTensor(transfer.tensor, stream));
    operations.push_back(
        {std::move(tensor), transfer.sends != 0, transfer.peer, transfer.tag});
  }
  return tandem_future{group.Batch(operations, ToStream(stream))};
}

// Runs the body of a C function that issues an operation. `issue` takes the
// group, and returns the future's object in a StatusOr. See tandem.h for what
// happens with and without `result`.
template <typename F>
tandem_error* RunOperation(tandem_group* group, tandem_future** result,
                           F issue) {
  return Guard([&]() -> absl::Status {
    if (result != nullptr) *result = nullptr;
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    // Allocate the handle first. Once the operation has been issued, an error
    // would tell the caller that its memory is no longer in use.
    auto handle =
        result != nullptr ? std::make_unique<tandem_future>() : nullptr;
    TANDEM_ASSIGN_OR_RETURN(tandem_future issued, issue(group->group));
    if (result == nullptr) return issued.future.Wait();
    // A failure of the group always goes to the future, so that where a program
    // sees it does not depend on timing.
    if (issued.future.HasFailed()) {
      absl::Status error = issued.future.Wait();
      if (absl::IsInvalidArgument(error) || absl::IsUnimplemented(error)) {
        return error;
      }
    }
    *handle = std::move(issued);
    *result = handle.release();
    return absl::OkStatus();
  });
}

// An array that is the input or the output of a collective.
struct Array {
  const void* data = nullptr;
  int64_t parts = 0;  // How many times `count` elements it holds; 0 if unused.
};

// Issues `call` with the arrays `input` and `output`.
tandem_error* IssueOnArrays(tandem_group* group, tandem_collective call,
                            Array input, Array output, int64_t count,
                            tandem_dtype dtype, tandem_future** future) {
  // A whole has two dimensions, so that FootprintOf checks their product.
  const std::array<int64_t, 2> input_shape = {input.parts, count};
  const std::array<int64_t, 2> output_shape = {output.parts, count};
  const auto view = [&](Array array, const std::array<int64_t, 2>& shape) {
    const int32_t ndim = array.parts > 1 ? 2 : 1;
    return tandem_tensor{const_cast<void*>(array.data), dtype, ndim,
                         &shape[2 - ndim]};
  };
  const tandem_tensor input_view = view(input, input_shape);
  const tandem_tensor output_view = view(output, output_shape);
  call.struct_size = sizeof call;
  call.inputs = &input_view;
  call.num_inputs = input.parts > 0 ? 1 : 0;
  call.outputs = &output_view;
  call.num_outputs = output.parts > 0 ? 1 : 0;
  return tandem_issue(group, &call, future);
}

Array Part(const void* data) { return {data, 1}; }

Array Whole(const tandem_group* group, const void* data) {
  return {data, tandem_group_size(group)};
}

Array WholeAtRoot(const tandem_group* group, const void* data, int root) {
  return tandem_group_rank(group) == root ? Whole(group, data) : Array();
}

}  // namespace

extern "C" {

tandem_error* tandem_issue(tandem_group* group,
                           const tandem_collective* collective,
                           tandem_future** future) {
  return RunOperation(
      group, future,
      [&](const c10d::ProcessGroup& ranks) -> absl::StatusOr<tandem_future> {
        absl::StatusOr<Future<>> issued = IssueCollective(ranks, collective);
        if (issued.ok()) return tandem_future{*std::move(issued)};
        // Other ranks may have issued theirs, which must not pair with this
        // rank's next collective.
        ranks.Issue({.kind = OpKind::kRefused});
        return issued.status();
      });
}

tandem_error* tandem_issue_batch(tandem_group* group, const tandem_batch* batch,
                                 tandem_future** future) {
  return RunOperation(group, future, [&](const c10d::ProcessGroup& ranks) {
    return IssueBatch(ranks, batch);
  });
}

tandem_error* tandem_barrier(tandem_group* group, tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_BARRIER}, {}, {}, 0,
                       TANDEM_FLOAT32, future);
}

tandem_error* tandem_broadcast(tandem_group* group, void* data, int64_t count,
                               tandem_dtype dtype, int root,
                               tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_BROADCAST, .root = root}, {},
                       Part(data), count, dtype, future);
}

tandem_error* tandem_all_reduce(tandem_group* group, void* data, int64_t count,
                                tandem_dtype dtype, tandem_reduce_op op,
                                tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_ALL_REDUCE, .op = op}, {},
                       Part(data), count, dtype, future);
}

tandem_error* tandem_reduce(tandem_group* group, void* data, int64_t count,
                            tandem_dtype dtype, tandem_reduce_op op, int root,
                            tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_REDUCE, .op = op, .root = root},
                       {}, Part(data), count, dtype, future);
}

tandem_error* tandem_all_gather(tandem_group* group, const void* part,
                                void* whole, int64_t count, tandem_dtype dtype,
                                tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_ALL_GATHER}, Part(part),
                       Whole(group, whole), count, dtype, future);
}

tandem_error* tandem_gather(tandem_group* group, const void* part, void* whole,
                            int64_t count, tandem_dtype dtype, int root,
                            tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_GATHER, .root = root}, Part(part),
                       WholeAtRoot(group, whole, root), count, dtype, future);
}

tandem_error* tandem_scatter(tandem_group* group, const void* whole, void* part,
                             int64_t count, tandem_dtype dtype, int root,
                             tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_SCATTER, .root = root},
                       WholeAtRoot(group, whole, root), Part(part), count,
                       dtype, future);
}

tandem_error* tandem_reduce_scatter(tandem_group* group, const void* whole,
                                    void* part, int64_t count,
                                    tandem_dtype dtype, tandem_reduce_op op,
                                    tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_REDUCE_SCATTER, .op = op},
                       Whole(group, whole), Part(part), count, dtype, future);
}

tandem_error* tandem_all_to_all(tandem_group* group, const void* whole_input,
                                void* whole_output, int64_t count,
                                tandem_dtype dtype, tandem_future** future) {
  return IssueOnArrays(group, {.kind = TANDEM_ALL_TO_ALL},
                       Whole(group, whole_input), Whole(group, whole_output),
                       count, dtype, future);
}

tandem_error* tandem_send(tandem_group* group, const void* data, int64_t count,
                          tandem_dtype dtype, int to, int tag,
                          tandem_future** future) {
  const tandem_transfer send = {
      {const_cast<void*>(data), dtype, 1, &count}, /*sends=*/1, to, tag};
  const tandem_batch batch = {sizeof batch, &send, 1};
  return tandem_issue_batch(group, &batch, future);
}

tandem_error* tandem_recv(tandem_group* group, void* data, int64_t count,
                          tandem_dtype dtype, int from, int tag,
                          tandem_future** future) {
  const tandem_transfer receive = {
      {data, dtype, 1, &count}, /*sends=*/0, from, tag};
  const tandem_batch batch = {sizeof batch, &receive, 1};
  return tandem_issue_batch(group, &batch, future);
}

}  // extern "C"
}  // namespace tandem::capi
