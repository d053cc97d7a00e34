// Tells whether tensors share memory, for the calls that write one operand
// while they read or write another.
//
// The answers are exact, in bytes, for any strides and element types. Views
// that interleave without sharing a byte, such as two columns of a matrix, do
// not overlap. Only addresses are compared, so one block that is mapped at two
// addresses counts as two.
//
// Layouts that come from slicing and transposing take a few steps to decide.
// The general question is NP-complete, so a function that would need more than
// kMaxOverlapSteps fails with InvalidArgument instead.

#ifndef TANDEM_CORE_TENSOR_OVERLAP_H_
#define TANDEM_CORE_TENSOR_OVERLAP_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/tensor.h"

namespace tandem {

// The most steps that one call searches for a shared byte. CheckDisjoint gets
// kOverlapStepsPerTensor more for each tensor in its list.
inline constexpr int64_t kMaxOverlapSteps = 1'000'000;
inline constexpr int64_t kOverlapStepsPerTensor = 100;

enum class Overlap {
  // The tensors share no byte. An empty tensor shares none with any.
  kNone,
  // They have one type and shape, and each index names one element in both.
  kSameView,
  // They share a byte in any other way.
  kPartial,
};

// Returns whether two different indices of `tensor` name the same element.
absl::StatusOr<bool> OverlapsItself(const Tensor& tensor);

absl::StatusOr<Overlap> OverlapOf(const Tensor& a, const Tensor& b);

// Whether a list may hold the very same view more than once.
enum class Repeats { kRefused, kAllowed };

// Fails if two of `tensors` overlap. Null entries are skipped. The error names
// both by their index in the list, after `plural`, as in "parameters 0 and 3".
//
// It sorts the list instead of comparing every pair, and takes O(n log n) time
// even for interleaved views, such as all the columns or tiles of a matrix.
absl::Status CheckDisjoint(const char* plural,
                           absl::Span<const Tensor* const> tensors,
                           Repeats repeats);

// Returns Tensor::Describe(), followed by the strides unless the tensor is
// contiguous, for an error about an overlap.
std::string DescribeLayout(const Tensor& tensor);

}  // namespace tandem

#endif  // TANDEM_CORE_TENSOR_OVERLAP_H_
