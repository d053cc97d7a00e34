// Collectives as data: what each rank gives, and what a serial program makes of
// that. It shares no arithmetic with the backends.

#ifndef TANDEM_TESTS_CONFORMANCE_REFERENCE_H_
#define TANDEM_TESTS_CONFORMANCE_REFERENCE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/c10d/process_group.h"

namespace tandem::test {

// One call of a collective on all ranks.
struct Scenario {
  // Every kind of collective with data, even and uneven.
  static std::vector<Scenario> AllForms(int ranks);

  // Whether it takes one tensor, which starts as the input.
  bool has_one_tensor() const { return kind <= c10d::OpKind::kReduce; }

  // The bytes that a rank starts with, and those that it should end with. They
  // are empty for a tensor that the rank does not use.
  std::string Input(int rank) const;
  std::string Expected(int rank) const;

  // Says what is wrong with a rank's result; nothing if it is right.
  std::string Judge(int rank, std::string_view result) const;

  // Where the smaller of a rank's two tensors lies in the larger, in elements.
  int64_t OwnOffset(int rank) const;

  Future<> Issue(const c10d::ProcessGroup& group, const Tensor& input,
                 const Tensor& output) const;

  std::string Describe() const;

  c10d::OpKind kind;
  bool uneven = false;
  int ranks = 1;
  int root = 0;
  int64_t count = 7;  // The elements of a part; if they are uneven, about that.
  DType dtype = DType::kInt32;
  ReduceOp op = ReduceOp::kSum;

 private:
  int64_t Count(int from, int to) const;
  int64_t OffsetInInput(int from, int to) const;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_REFERENCE_H_
