#include "tandem/tools/simulate/collective_call.h"

#include <cstring>

#include "absl/strings/str_format.h"

namespace tandem::simulate {
namespace {

using c10d::Bytes;
using c10d::OpKind;

// Element i of the input of rank r is (r + 1) * FactorAt(i) + i, so a sum over
// the ranks has a closed form.
uint32_t FactorAt(size_t index) {
  return static_cast<uint32_t>((index + 1) * 0x9E3779B97F4A7C15 >> 32) | 1;
}

uint32_t InputAt(int rank, size_t index) {
  return (rank + 1) * FactorAt(index) + static_cast<uint32_t>(index);
}

uint32_t SumAt(int ranks, size_t index) {
  return static_cast<uint32_t>(
      uint64_t{1} * ranks * (ranks + 1) / 2 * FactorAt(index) + ranks * index);
}

// Returns whether each element i of `bytes` is `expected(i)`.
template <typename F>
bool Holds(Bytes bytes, F expected) {
  for (size_t i = 0; i < bytes.size() / sizeof(uint32_t); ++i) {
    const uint32_t value = expected(i);
    if (std::memcmp(&bytes[i * sizeof(value)], &value, sizeof(value)) != 0) {
      return false;
    }
  }
  return true;
}

// Return whether a rank's input, or its output, has a part for every rank.
bool SplitsInput(OpKind kind) {
  return kind >= OpKind::kScatter && kind <= OpKind::kAllToAll;
}
bool SplitsOutput(OpKind kind) {
  return kind == OpKind::kAllGather || kind == OpKind::kGather ||
         kind == OpKind::kAllToAll;
}

}  // namespace

CollectiveCall::CollectiveCall(int ranks, const Shape& shape)
    : ranks_(ranks), shape_(shape), buffers_(2 * ranks) {
  const OpKind kind = shape.kind;
  for (int rank = 0; rank < ranks; ++rank) {
    c10d::Operation& operation = operations_.emplace_back(c10d::Operation{
        .signature = {.count = shape.is_uneven ? 0 : shape.count,
                      .root = shape.root,
                      .kind = kind,
                      .dtype_code = static_cast<uint8_t>(shape.dtype),
                      .op_code = static_cast<uint8_t>(shape.op),
                      .uneven = static_cast<uint8_t>(shape.is_uneven)},
        .rank = rank,
        .ranks = ranks});
    if (kind == OpKind::kBarrier) continue;
    const size_t own_bytes = Count(rank, rank) * SizeOf(shape.dtype);
    size_t input_bytes = SplitsInput(kind) ? ranks * own_bytes : own_bytes;
    size_t output_bytes = SplitsOutput(kind) ? ranks * own_bytes : own_bytes;
    if (shape.is_uneven && SplitsInput(kind)) {
      operation.input_ends = PartEnds(rank, /*sends=*/true);
      input_bytes = operation.input_ends.back();
    }
    if (shape.is_uneven && SplitsOutput(kind)) {
      operation.output_ends = PartEnds(rank, /*sends=*/false);
      output_bytes = operation.output_ends.back();
    }

    const bool is_root = rank == shape.root;
    const bool from_root =
        kind == OpKind::kBroadcast || kind == OpKind::kScatter;
    const bool to_root = kind == OpKind::kReduce || kind == OpKind::kGather;
    std::vector<std::byte>& input = buffers_[2 * rank];
    input.resize(from_root && !is_root ? 0 : input_bytes);
    for (size_t i = 0; i < input.size() / sizeof(uint32_t); ++i) {
      const uint32_t value = InputAt(rank, i);
      std::memcpy(&input[i * sizeof(value)], &value, sizeof(value));
    }
    operation.input = absl::MakeSpan(input);
    if ((to_root && !is_root) || (kind == OpKind::kBroadcast && is_root)) {
      continue;
    }
    const bool is_in_place =
        kind == OpKind::kAllReduce || kind == OpKind::kReduce;
    buffers_[2 * rank + 1].resize(is_in_place ? 0 : output_bytes);
    operation.output =
        absl::MakeSpan(buffers_[2 * rank + (is_in_place ? 0 : 1)]);
  }
}

size_t CollectiveCall::Count(int from, int to) const {
  if (!shape_.is_uneven) return shape_.count;
  const int turn = (SplitsOutput(shape_.kind) ? 3 * from : 0) +
                   (SplitsInput(shape_.kind) ? to : 0);
  return shape_.count * (turn % 5) / 2;
}

std::vector<size_t> CollectiveCall::PartEnds(int rank, bool sends) const {
  std::vector<size_t> ends;
  size_t end = 0;
  for (int peer = 0; peer < ranks_; ++peer) {
    end +=
        (sends ? Count(rank, peer) : Count(peer, rank)) * SizeOf(shape_.dtype);
    ends.push_back(end);
  }
  return ends;
}

std::string CollectiveCall::Check(int rank) const {
  const c10d::Operation& own = operations_[rank];
  if (own.input.data() != own.output.data() &&
      !Holds(own.input, [&](size_t i) { return InputAt(rank, i); })) {
    return absl::StrFormat("the input of rank %d has changed", rank);
  }
  // Returns where the elements for this rank start in the input of `sender`.
  const auto start_at = [&](int sender) -> size_t {
    const c10d::Operation& other = operations_[sender];
    return (other.To(rank).data() - other.input.data()) / sizeof(uint32_t);
  };
  if (Reduces(shape_.kind)) {
    const size_t start = own.output.empty() ? 0 : start_at(rank);
    return Holds(own.output, [&](size_t i) { return SumAt(ranks_, start + i); })
               ? ""
               : absl::StrFormat("rank %d has a wrong sum", rank);
  }
  const bool from_all = SplitsOutput(shape_.kind);
  for (int from = from_all ? 0 : shape_.root;
       from < (from_all ? ranks_ : shape_.root + 1); ++from) {
    if (own.From(from).empty()) continue;
    const size_t start = start_at(from);
    if (!Holds(own.From(from),
               [&](size_t i) { return InputAt(from, start + i); })) {
      return absl::StrFormat("rank %d has wrong data from rank %d", rank, from);
    }
  }
  return "";
}

}  // namespace tandem::simulate
