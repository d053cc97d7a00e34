#include "tandem/c10d/schedule/plain_request.h"

#include <cstdint>
#include <functional>
#include <optional>

namespace tandem::c10d {
namespace {

// Returns whether a host backend can use `tensor` where it is.
bool IsPlain(const Tensor& tensor, bool is_written) {
  return tensor.is_contiguous() && tensor.storage().is_cpu() &&
         !(is_written && tensor.storage().is_read_only());
}

Bytes PlainBytes(const Tensor& tensor) {
  return {tensor.data<std::byte>(), tensor.nbytes()};
}

// Returns Signature::count for a collective with equal parts, whose input and
// output have these numbers of elements. Returns nullopt if they do not fit.
std::optional<uint64_t> CountOfPart(const Request& request,
                                    const Operation& operation, uint64_t input,
                                    uint64_t output) {
  const uint64_t ranks = operation.ranks;
  const bool is_root = request.root == operation.rank;
  const auto count_if = [](bool fits, uint64_t count) {
    return fits ? std::optional(count) : std::nullopt;
  };
  switch (request.kind) {
    case OpKind::kAllGather:
      return count_if(output == input * ranks, input);
    case OpKind::kGather:
      return count_if(!is_root || output == input * ranks, input);
    case OpKind::kScatter:
      return count_if(!is_root || input == output * ranks, output);
    case OpKind::kReduceScatter:
      return count_if(input == output * ranks, output);
    case OpKind::kAllToAll:
      return count_if(input == output && input % ranks == 0, input / ranks);
    default:
      return request.input.empty() ? output : input;
  }
}

bool TryPreparePlainCollective(const Request& request, Operation& operation) {
  if (request.input.size() > 1 || request.output.size() > 1 ||
      request.counts != nullptr || request.root < 0 ||
      request.root >= operation.ranks) {
    return false;
  }
  const Tensor* const input =
      request.input.empty() ? nullptr : &request.input[0];
  const Tensor* const output =
      request.output.empty() ? nullptr : &request.output[0];
  if (input == nullptr && output == nullptr) {
    return request.kind == OpKind::kBarrier;
  }
  const DType dtype = (input != nullptr ? input : output)->dtype();
  if (input != nullptr) {
    if (!IsPlain(*input, /*is_written=*/false)) return false;
    operation.input = PlainBytes(*input);
  }
  if (output != nullptr) {
    if (!IsPlain(*output, /*is_written=*/true) || output->dtype() != dtype) {
      return false;
    }
    operation.output = PlainBytes(*output);
  }
  // The kinds up to kReduce have one tensor, which may be read and written.
  const bool overlaps =
      request.kind > OpKind::kReduce &&
      std::less()(operation.input.begin(), operation.output.end()) &&
      std::less()(operation.output.begin(), operation.input.end());
  const std::optional<uint64_t> count =
      CountOfPart(request, operation, input != nullptr ? input->numel() : 0,
                  output != nullptr ? output->numel() : 0);
  if (overlaps || !count || !IsDefinedFor(request.op, dtype)) return false;

  if (output != nullptr) output->MarkChanged();
  operation.signature = {.count = *count,
                         .root = request.root,
                         .kind = request.kind,
                         .dtype_code = static_cast<uint8_t>(dtype),
                         .op_code = static_cast<uint8_t>(request.op)};
  return true;
}

bool TryPreparePlainTransfer(const TransferRequest& transfer,
                             Operation& operation) {
  const Tensor& tensor = *transfer.tensor;
  if (!IsPlain(tensor, /*is_written=*/!transfer.sends) || transfer.tag < 0 ||
      transfer.peer < 0 || transfer.peer >= operation.ranks ||
      transfer.peer == operation.rank) {
    return false;
  }
  if (!transfer.sends) tensor.MarkChanged();
  operation.transfers.emplace_back(transfer.sends, transfer.peer, transfer.tag,
                                   tensor.dtype(), PlainBytes(tensor));
  return true;
}

}  // namespace

bool TryPreparePlain(const Request& request, PreparedCall& call) {
  // Only RecvFromAny has a `sender`.
  if (request.stream != nullptr || request.sender != nullptr ||
      (request.timeout && *request.timeout <= absl::ZeroDuration())) {
    return false;
  }
  call.Reset(request);
  if (IsCollective(request.kind)) {
    return TryPreparePlainCollective(request, call.operation);
  }
  return request.transfers.size() == 1 &&
         TryPreparePlainTransfer(request.transfers[0], call.operation);
}

void KeepPlainTensorsAlive(const Request& request, PreparedCall& call) {
  if (!request.transfers.empty()) {
    call.buffers.KeepAlive(request.transfers[0].tensor->storage());
  }
  if (!request.input.empty()) {
    call.buffers.KeepAlive(request.input[0].storage());
  }
  if (!request.output.empty() &&
      (request.input.empty() || request.kind > OpKind::kReduce)) {
    call.buffers.KeepAlive(request.output[0].storage());
  }
}

}  // namespace tandem::c10d
