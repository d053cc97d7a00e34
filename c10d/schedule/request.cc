#include "tandem/c10d/schedule/request.h"

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "tandem/c10d/schedule/plain_request.h"
#include "tandem/core/status.h"
#include "tandem/core/tensor/overlap.h"

namespace tandem::c10d {
namespace {

// Returns a hash of the fact that rank `from` sends `count` elements to rank
// `to`. Ranks compare sums of these, so it must be the same in every process,
// which absl::Hash is not.
uint64_t Digest(uint64_t from, uint64_t to, uint64_t count) {
  uint64_t digest = 0;
  for (const uint64_t value : {from, to, count}) {
    digest = (digest + value + 1) * 0x9E3779B97F4A7C15;
    digest = (digest ^ (digest >> 32)) * 0xD6E8FEB86659FD93;
    digest ^= digest >> 32;
  }
  return digest;
}

// The input or the output of a collective: a list of tensors of one type, taken
// end to end.
class Elements {
 public:
  explicit Elements(absl::Span<const Tensor> tensors) : tensors_(tensors) {
    for (const Tensor& tensor : tensors) count_ += tensor.numel();
  }

  int64_t count() const { return count_; }

  // Returns text such as "float32[2, 3]" or "4 tensors of 24 elements in all".
  std::string Describe() const {
    return tensors_.size() == 1
               ? tensors_[0].Describe()
               : absl::StrFormat("%d tensors of %d elements in all",
                                 tensors_.size(), count_);
  }

 private:
  absl::Span<const Tensor> tensors_;
  int64_t count_ = 0;
};

// Checks that a collective's tensors have one element type, for which the
// reduction is defined, and that its outputs are writable. Marks the outputs as
// changed, and puts the type and the reduction in `signature`.
absl::Status CheckTypes(const Request& request, Signature& signature) {
  const Tensor* first = nullptr;
  for (const absl::Span<const Tensor> tensors :
       {request.input, request.output}) {
    for (const Tensor& tensor : tensors) {
      if (first == nullptr) first = &tensor;
      if (tensor.dtype() != first->dtype()) {
        return InvalidArgument("the tensors differ in type: %s and %s",
                               first->Describe(), tensor.Describe());
      }
    }
  }
  for (const Tensor& tensor : request.output) {
    TANDEM_RETURN_IF_ERROR(tensor.CheckWritable());
    tensor.MarkChanged();
  }
  const DType dtype = first == nullptr ? DType::kFloat32 : first->dtype();
  if (!IsDefinedFor(request.op, dtype)) {
    return InvalidArgument("the reduction %s is not defined for %s",
                           NameOf(request.op), NameOf(dtype));
  }
  signature.dtype_code = static_cast<uint8_t>(dtype);
  signature.op_code = static_cast<uint8_t>(request.op);
  return absl::OkStatus();
}

// Checks that there is one count for each rank, and that none is negative.
absl::Status CheckCounts(absl::Span<const int64_t> counts, int ranks) {
  if (std::ssize(counts) != ranks) {
    return InvalidArgument("there are %d counts for %d ranks", counts.size(),
                           ranks);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (counts[rank] < 0) {
      return InvalidArgument("the count for rank %d is %d", rank, counts[rank]);
    }
  }
  return absl::OkStatus();
}

// Returns the offset in bytes at which each of the parts of `counts` elements
// of `dtype` ends.
absl::StatusOr<std::vector<size_t>> PartEnds(DType dtype,
                                             absl::Span<const int64_t> counts) {
  std::vector<size_t> ends;
  ends.reserve(counts.size());
  int64_t total = 0;
  for (const int64_t count : counts) {
    int64_t bytes = 0;
    if (__builtin_mul_overflow(count, SizeOf(dtype), &bytes) ||
        __builtin_add_overflow(total, bytes, &total)) {
      return InvalidArgument("the sum of the counts overflows");
    }
    ends.push_back(total);
  }
  return ends;
}

// Returns PartEnds for the parts of `whole`, and fails unless they cover it
// exactly. `role` is "input" or "output", for the error message.
absl::StatusOr<std::vector<size_t>> PartEnds(const char* role,
                                             const Elements& whole, DType dtype,
                                             absl::Span<const int64_t> counts) {
  TANDEM_ASSIGN_OR_RETURN(std::vector<size_t> ends, PartEnds(dtype, counts));
  const auto total = static_cast<int64_t>(ends.back() / SizeOf(dtype));
  if (total == whole.count()) return ends;
  return InvalidArgument("the counts add up to %d, and the %s is %s", total,
                         role, whole.Describe());
}

// CheckSizes for an all-to-all.
absl::Status CheckAllToAllSizes(const Request& request, Operation& operation) {
  const Elements input(request.input);
  const Elements output(request.output);
  Signature& signature = operation.signature;
  if (request.counts == nullptr) {
    signature.count = input.count() / operation.ranks;
    if (input.count() == output.count() &&
        input.count() % operation.ranks == 0) {
      return absl::OkStatus();
    }
    return InvalidArgument(
        "%s and %s must have the same elements, a multiple of %d",
        input.Describe(), output.Describe(), operation.ranks);
  }
  TANDEM_RETURN_IF_ERROR(CheckCounts(*request.counts, operation.ranks));
  TANDEM_RETURN_IF_ERROR(CheckCounts(*request.output_counts, operation.ranks));
  TANDEM_ASSIGN_OR_RETURN(
      operation.input_ends,
      PartEnds("input", input, signature.dtype(), *request.counts));
  TANDEM_ASSIGN_OR_RETURN(
      operation.output_ends,
      PartEnds("output", output, signature.dtype(), *request.output_counts));
  signature.uneven = 1;
  // Each pair's digest is added by its sender and subtracted by its receiver,
  // so the ranks' totals add up to zero if they agree on all counts.
  for (int peer = 0; peer < operation.ranks; ++peer) {
    signature.count +=
        Digest(operation.rank, peer, (*request.counts)[peer]) -
        Digest(peer, operation.rank, (*request.output_counts)[peer]);
  }
  const int own = operation.rank;
  if ((*request.counts)[own] == (*request.output_counts)[own]) {
    return absl::OkStatus();
  }
  return InvalidArgument("this rank sends itself %d elements, and receives %d",
                         (*request.counts)[own], (*request.output_counts)[own]);
}

// CheckSizes for a collective in which every rank has a part, and some or all
// have the whole. If it `gathers`, the part is the input and the whole the
// output; otherwise they are the other way round.
absl::Status CheckGatherOrScatterSizes(const Request& request, bool gathers,
                                       Operation& operation) {
  const Elements part(gathers ? request.input : request.output);
  const Elements whole(gathers ? request.output : request.input);
  const bool has_whole = request.root == operation.rank ||
                         request.kind == OpKind::kAllGather ||
                         request.kind == OpKind::kReduceScatter;
  const char* role = gathers ? "output" : "input";
  Signature& signature = operation.signature;
  signature.count = part.count();
  if (request.counts == nullptr) {
    if (!has_whole || (whole.count() % operation.ranks == 0 &&
                       whole.count() / operation.ranks == part.count())) {
      return absl::OkStatus();
    }
    return InvalidArgument(
        "the %s is %s, and must have %d times the elements of %s", role,
        whole.Describe(), operation.ranks, part.Describe());
  }

  const absl::Span<const int64_t> counts = *request.counts;
  TANDEM_RETURN_IF_ERROR(CheckCounts(counts, operation.ranks));
  if (counts[operation.rank] != part.count()) {
    return InvalidArgument("the count for this rank is %d, and its %s is %s",
                           counts[operation.rank], gathers ? "input" : "output",
                           part.Describe());
  }
  // A rank without the whole needs the ends too, if it forwards others' parts.
  std::vector<size_t>& ends =
      gathers ? operation.output_ends : operation.input_ends;
  TANDEM_ASSIGN_OR_RETURN(
      ends, has_whole ? PartEnds(role, whole, signature.dtype(), counts)
                      : PartEnds(signature.dtype(), counts));
  // Counts that are all equal give the same signature as no counts.
  if (std::ranges::adjacent_find(counts, std::not_equal_to()) != counts.end()) {
    signature.uneven = 1;
    signature.count = 0;
    for (int rank = 0; rank < operation.ranks; ++rank) {
      signature.count += Digest(rank, rank, counts[rank]);
    }
  }
  return absl::OkStatus();
}

// Checks that the sizes of a collective's tensors fit each other and its
// counts. Sets the signature's `count` and `uneven`, and the ends of the parts.
absl::Status CheckSizes(const Request& request, Operation& operation) {
  switch (request.kind) {
    case OpKind::kAllGather:
    case OpKind::kGather:
      return CheckGatherOrScatterSizes(request, /*gathers=*/true, operation);
    case OpKind::kScatter:
    case OpKind::kReduceScatter:
      return CheckGatherOrScatterSizes(request, /*gathers=*/false, operation);
    case OpKind::kAllToAll:
      return CheckAllToAllSizes(request, operation);
    default:
      operation.signature.count =
          Elements(request.input.empty() ? request.output : request.input)
              .count();
      return absl::OkStatus();
  }
}

// Fails if the input and the output of a prepared collective overlap, unless
// one is exactly this rank's part of the other, which an all-to-all does not
// allow either. If either is packed, any overlap is harmless: the input is then
// read in full before the output is written.
absl::Status CheckInputAgainstOutput(const Request& request,
                                     const Operation& operation) {
  if (operation.input.empty() || operation.output.empty()) {
    return absl::OkStatus();
  }
  const Tensor& input = request.input[0];
  const Tensor& output = request.output[0];
  if (operation.input.data() != input.data() ||
      operation.output.data() != output.data()) {
    return absl::OkStatus();
  }
  TANDEM_ASSIGN_OR_RETURN(const Overlap overlap, OverlapOf(input, output));
  const bool has_in_place_form = operation.kind() != OpKind::kAllToAll;
  if (overlap == Overlap::kNone ||
      (has_in_place_form && operation.To(operation.rank).data() ==
                                operation.From(operation.rank).data())) {
    return absl::OkStatus();
  }
  return InvalidArgument("the input, %s, and the output, %s, overlap%s",
                         input.Describe(), output.Describe(),
                         has_in_place_form
                             ? ", and one is not this rank's part of the other"
                             : "");
}

// Validates a collective, and fills in its signature, input and output.
absl::Status PrepareCollective(const Request& request, Staging& staging,
                               PreparedCall& call) {
  Operation& operation = call.operation;
  if (request.root < 0 || request.root >= operation.ranks) {
    return InvalidArgument("root %d is not a rank of this group of %d",
                           request.root, operation.ranks);
  }
  operation.signature.root = request.root;
  TANDEM_RETURN_IF_ERROR(CheckTypes(request, operation.signature));
  TANDEM_RETURN_IF_ERROR(CheckSizes(request, operation));

  // Only the kinds up to kReduce take a single tensor that may be both read and
  // written. The later kinds take two, and are not in place even if the caller
  // passes the same tensor twice.
  const bool in_place = request.kind <= OpKind::kReduce &&
                        request.input.size() == request.output.size();
  if (!request.input.empty()) {
    TANDEM_ASSIGN_OR_RETURN(operation.input,
                            call.buffers.Add(request.input, /*reads=*/true,
                                             /*writes=*/in_place, staging));
  }
  if (in_place) {
    operation.output = operation.input;
    return absl::OkStatus();
  }
  if (!request.output.empty()) {
    TANDEM_ASSIGN_OR_RETURN(operation.output,
                            call.buffers.Add(request.output, /*reads=*/false,
                                             /*writes=*/true, staging));
  }
  return CheckInputAgainstOutput(request, operation);
}

// Validates one send or receive, and appends it to the operation's transfers.
absl::Status PrepareTransfer(const TransferRequest& request, Staging& staging,
                             PreparedCall& call) {
  Operation& operation = call.operation;
  const bool from_any = request.peer == kAnyRank && !request.sends;
  if (!from_any && (request.peer < 0 || request.peer >= operation.ranks)) {
    return InvalidArgument("%d is not a rank of this group of %d", request.peer,
                           operation.ranks);
  }
  if (from_any && operation.ranks == 1) {
    return InvalidArgument("the group has no other rank");
  }
  if (request.peer == operation.rank) {
    return InvalidArgument("rank %d cannot %s itself", operation.rank,
                           request.sends ? "send to" : "receive from");
  }
  if (request.tag < 0) {
    return InvalidArgument("the tag %d is negative", request.tag);
  }
  if (!request.sends) {
    TANDEM_RETURN_IF_ERROR(request.tensor->CheckWritable());
    request.tensor->MarkChanged();
  }
  TANDEM_ASSIGN_OR_RETURN(const Bytes bytes,
                          call.buffers.Add({request.tensor, 1}, request.sends,
                                           !request.sends, staging));
  operation.transfers.push_back({request.sends, request.peer, request.tag,
                                 request.tensor->dtype(), bytes});
  return absl::OkStatus();
}

// Fails if two receives of a batch overlap.
absl::Status CheckReceivesAreDisjoint(absl::Span<const TransferRequest> batch) {
  absl::InlinedVector<const Tensor*, 8> receives;
  receives.reserve(batch.size());
  for (const TransferRequest& transfer : batch) {
    receives.push_back(transfer.sends ? nullptr : transfer.tensor);
  }
  return CheckDisjoint("the receives at indices", receives, Repeats::kRefused);
}

// Packs each send of a prepared batch whose bytes a receive would overwrite, so
// that it sends the data as it was before the batch. The receives must be
// disjoint. Comparing the backend's bytes is enough, since a packed send is
// copied before any transfer starts, and a packed receive after all have ended.
absl::Status PackOverwrittenSends(absl::Span<const TransferRequest> batch,
                                  Staging& staging, PreparedCall& call) {
  std::vector<Transfer>& transfers = call.operation.transfers;
  absl::InlinedVector<Bytes, 8> received;
  for (const Transfer& transfer : transfers) {
    if (!transfer.sends && !transfer.bytes.empty()) {
      received.push_back(transfer.bytes);
    }
  }
  std::ranges::sort(received, {}, &Bytes::end);
  for (size_t index = 0; index < transfers.size(); ++index) {
    Bytes& sent = transfers[index].bytes;
    if (!transfers[index].sends || sent.empty()) continue;
    // Find the lowest receive that ends above the start of the send.
    const auto lowest =
        std::ranges::upper_bound(received, sent.begin(), {}, &Bytes::end);
    if (lowest != received.end() && std::less()(lowest->begin(), sent.end())) {
      TANDEM_ASSIGN_OR_RETURN(
          sent, call.buffers.Pack({batch[index].tensor, 1}, /*reads=*/true,
                                  /*writes=*/false, staging));
    }
  }
  return absl::OkStatus();
}

// Returns the storage of the request's first tensor that is on a device, or
// null if there is none.
const Storage* FirstOnDevice(const Request& request) {
  for (const absl::Span<const Tensor> tensors :
       {request.input, request.output}) {
    for (const Tensor& tensor : tensors) {
      if (!tensor.storage().is_cpu()) return &tensor.storage();
    }
  }
  for (const TransferRequest& transfer : request.transfers) {
    if (!transfer.tensor->storage().is_cpu()) {
      return &transfer.tensor->storage();
    }
  }
  return nullptr;
}

// Makes `call` follow the work that is queued on `stream` so far. If the stream
// is capturing a graph, the call becomes part of that.
absl::Status OrderAfter(const Stream& stream, const Staging& staging,
                        PreparedCall& call) {
  if (!stream.IsCapturing()) {
    call.ready = stream.Record();
    return absl::OkStatus();
  }
  if (!staging.backend_can_capture()) {
    return Unimplemented("it cannot be captured in a CUDA graph");
  }
  const Device device = staging.backend_stream().device();
  if (stream.device() != device || stream == device.default_stream()) {
    return Unimplemented(
        "it can be captured in a CUDA graph only on a stream of %s, and not on "
        "the default one",
        device.name());
  }
  if (!call.buffers.AreAllInPlace()) {
    return Unimplemented(
        "it needs a temporary buffer, and so cannot be captured in a CUDA "
        "graph; pass single contiguous tensors that do not overlap");
  }
  call.buffers.RecordStream(stream);
  call.operation.capture_stream = stream;
  return absl::OkStatus();
}

// The general path of Prepare, for a request that is not plain.
absl::Status PrepareFully(const Request& request, Staging& staging,
                          PreparedCall& call) {
  call.Reset(request);
  if (request.timeout) TANDEM_RETURN_IF_ERROR(CheckTimeout(*request.timeout));
  if (IsCollective(request.kind)) {
    TANDEM_RETURN_IF_ERROR(PrepareCollective(request, staging, call));
  }
  for (const TransferRequest& transfer : request.transfers) {
    TANDEM_RETURN_IF_ERROR(PrepareTransfer(transfer, staging, call));
  }
  if (request.transfers.size() > 1) {
    TANDEM_RETURN_IF_ERROR(CheckReceivesAreDisjoint(request.transfers));
    TANDEM_RETURN_IF_ERROR(
        PackOverwrittenSends(request.transfers, staging, call));
  }
  if (request.stream != nullptr) {
    return OrderAfter(*request.stream, staging, call);
  }
  const Storage* first = FirstOnDevice(request);
  return first == nullptr ? absl::OkStatus()
                          : OrderAfter(first->stream(), staging, call);
}

}  // namespace

absl::Status CheckTimeout(absl::Duration timeout) {
  if (timeout > absl::ZeroDuration()) return absl::OkStatus();
  return InvalidArgument("the timeout must be positive, not %s",
                         absl::FormatDuration(timeout));
}

absl::Status Prepare(const Request& request, Staging& staging,
                     PreparedCall& call) {
  if (!staging.backend_stream().is_cpu() || !TryPreparePlain(request, call)) {
    return PrepareFully(request, staging, call);
  }
  KeepPlainTensorsAlive(request, call);
  return absl::OkStatus();
}

}  // namespace tandem::c10d
