#include "tandem/c10d/nccl/library/calls.h"

#include <optional>

#include "tandem/c10d/nccl/library/integer_average.h"
#include "tandem/core/cuda/cuda.h"
#include "tandem/core/status.h"

namespace tandem::c10d::nccl {
namespace {

// Returns the NCCL type in which `dtype` is reduced, or nullopt if there is
// none.
std::optional<ncclDataType_t> TypeFor(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kInt8:
      return ncclInt8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUInt8:
    case DType::kBool:
      return ncclUint8;
    case DType::kUInt32:
      return ncclUint32;
    case DType::kUInt64:
      return ncclUint64;
    default:
      return std::nullopt;
  }
}

// Returns the NCCL reduction for `op` on `dtype`, or nullopt if there is none.
// NCCL has no bool, but on zeros and ones "or", which is also the sum of bools,
// is the maximum, and "and" is the minimum.
std::optional<ncclRedOp_t> ReductionFor(ReduceOp op, DType dtype) {
  const bool is_bool = dtype == DType::kBool;
  switch (op) {
    case ReduceOp::kSum:
      return is_bool ? ncclMax : ncclSum;
    case ReduceOp::kAverage:
      return ncclAvg;
    case ReduceOp::kProduct:
      return ncclProd;
    case ReduceOp::kMin:
      return ncclMin;
    case ReduceOp::kMax:
      return ncclMax;
    case ReduceOp::kBitAnd:
      return is_bool ? std::optional(ncclMin) : std::nullopt;
    case ReduceOp::kBitOr:
      return is_bool ? std::optional(ncclMax) : std::nullopt;
    default:
      return std::nullopt;
  }
}

// Makes the NCCL calls for one operation, between ncclGroupStart and
// ncclGroupEnd, and keeps their first error. Data that is not reduced is sent
// as bytes, which works for every element type.
class GroupedCalls {
 public:
  GroupedCalls(const Library& nccl, ncclComm_t comm, cudaStream_t stream)
      : nccl_(nccl), comm_(comm), stream_(stream) {}

  ncclResult_t result() const { return result_; }

  // Allreduces one byte, since NCCL has no barrier.
  void Barrier(void* barrier_buffer) {
    Call(nccl_.ncclAllReduce, barrier_buffer, barrier_buffer, 1, ncclUint8,
         ncclMax);
  }

  // Sends `bytes` to `peer`, or receives them. Does nothing if they are empty.
  void Transfer(bool sends, int peer, Bytes bytes) {
    if (bytes.empty()) return;
    sends ? Call(nccl_.ncclSend, bytes.data(), bytes.size(), ncclUint8, peer)
          : Call(nccl_.ncclRecv, bytes.data(), bytes.size(), ncclUint8, peer);
  }

  // Runs a collective that does not reduce. A broadcast and an even allgather
  // use NCCL's own collectives; the others become sends and receives.
  void MoveData(const Operation& operation) {
    const Bytes tensor = operation.tensor();
    if (operation.kind() == OpKind::kBroadcast) {
      return Call(nccl_.ncclBroadcast, tensor.data(), tensor.data(),
                  tensor.size(), ncclUint8, operation.signature.root);
    }
    if (operation.kind() == OpKind::kAllGather &&
        operation.signature.uneven == 0) {
      return Call(nccl_.ncclAllGather, operation.input.data(),
                  operation.output.data(), operation.input.size(), ncclUint8);
    }
    for (int peer = 0; peer < operation.ranks; ++peer) {
      if (peer == operation.rank &&
          operation.To(peer).data() == operation.From(peer).data()) {
        continue;
      }
      Transfer(/*sends=*/true, peer, operation.To(peer));
      Transfer(/*sends=*/false, peer, operation.From(peer));
    }
  }

  // Runs a collective that reduces.
  void Reduce(const Operation& operation) {
    const Signature& signature = operation.signature;
    const ncclDataType_t type = TypeFor(signature.dtype()).value_or(ncclUint8);
    const ncclRedOp_t op =
        ReductionFor(signature.op(), signature.dtype()).value_or(ncclSum);
    const void* const input = operation.input.data();
    void* const output = operation.output.data();
    if (signature.kind == OpKind::kAllReduce) {
      return Call(nccl_.ncclAllReduce, input, output, signature.count, type,
                  op);
    }
    if (signature.kind == OpKind::kReduceScatter && signature.uneven == 0) {
      return Call(nccl_.ncclReduceScatter, input, output, signature.count, type,
                  op);
    }
    // A reduce or an uneven reduce-scatter: one ncclReduce for each rank that
    // receives a result.
    for (int root = 0; root < operation.ranks; ++root) {
      const Bytes part = operation.To(root);
      if (part.empty()) continue;
      Call(nccl_.ncclReduce, part.data(),
           root == operation.rank ? output : nullptr,
           part.size() / SizeOf(signature.dtype()), type, op, root);
    }
  }

 private:
  // Calls `function` with `arguments`, the communicator and the stream, unless
  // an earlier call has failed.
  template <typename F, typename... Args>
  void Call(F function, Args... arguments) {
    if (result_ != ncclSuccess && result_ != ncclInProgress) return;
    result_ = function(arguments..., comm_, stream_);
  }

  const Library& nccl_;
  ncclComm* const comm_;
  CUstream_st* const stream_;
  ncclResult_t result_ = ncclSuccess;
};

}  // namespace

absl::Status Supports(const Operation& operation) {
  for (const Transfer& transfer : operation.transfers) {
    if (transfer.tag != 0) return Unimplemented("NCCL has no tags");
    if (transfer.peer == kAnyRank) {
      return Unimplemented("NCCL cannot receive from any rank");
    }
  }
  if (operation.is_captured() && IntegerAverage::IsNeededFor(operation)) {
    return Unimplemented(
        "an average of integers needs a temporary buffer, and so cannot be "
        "captured in a CUDA graph");
  }
  const Signature& signature = operation.signature;
  if (!Reduces(signature.kind) ||
      (TypeFor(signature.dtype()) &&
       ReductionFor(signature.op(), signature.dtype()))) {
    return absl::OkStatus();
  }
  return Unimplemented("NCCL has no %s of %s", NameOf(signature.op()),
                       NameOf(signature.dtype()));
}

void Launch(const Operation& operation, const Storage& barrier_buffer,
            Communicator& communicator) {
  CUstream_st* const stream =
      cuda::NativeStream(operation.is_captured() ? operation.capture_stream
                                                 : barrier_buffer.stream());
  const OpKind kind = operation.kind();
  const bool moves_bytes =
      !operation.input.empty() || !operation.output.empty();
  communicator.Launch([&](const Library& nccl, ncclComm_t comm) {
    GroupedCalls calls(nccl, comm, stream);
    if (kind == OpKind::kBarrier) calls.Barrier(barrier_buffer.data());
    if (moves_bytes) {
      Reduces(kind) ? calls.Reduce(operation) : calls.MoveData(operation);
    }
    for (const Transfer& transfer : operation.transfers) {
      calls.Transfer(transfer.sends, transfer.peer, transfer.bytes);
    }
    return calls.result();
  });
}

}  // namespace tandem::c10d::nccl
