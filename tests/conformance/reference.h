// The serial reference for collectives: it generates each rank's input, and
// computes in one process the result that each rank should get. It shares no
// arithmetic with the backends, so it cannot repeat their mistakes.
//
// To check one collective on a backend, every rank does this:
//
//   const Scenario scenario = {.kind = c10d::OpKind::kAllGather, .ranks = 3};
//   // Fill `input` with scenario.Input(rank), and make `output` as large as
//   // scenario.Expected(rank).
//   EXPECT_OK(scenario.Issue(group, input, output).Wait());
//   EXPECT_EQ(scenario.Judge(rank, BytesIn(output)), "");

#ifndef TANDEM_TESTS_CONFORMANCE_REFERENCE_H_
#define TANDEM_TESTS_CONFORMANCE_REFERENCE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/c10d/process_group.h"

namespace tandem::test {

// Describes one call of a collective on all ranks. Its data depends on the
// fields alone, so every process can compute any rank's input and result.
// Floating-point sums and products are exact for up to five ranks.
struct Scenario {
  // Returns a scenario for each kind of collective that carries data. A kind
  // that accepts uneven counts appears twice: with even parts, and with uneven.
  static std::vector<Scenario> AllForms(int ranks);

  // Returns whether the collective works in place on one tensor, which starts
  // as the input. Broadcast, AllReduce and Reduce do.
  bool has_one_tensor() const { return kind <= c10d::OpKind::kReduce; }

  // Input returns the bytes that `rank` starts with, and Expected those that it
  // should end with. Each is empty for a tensor that the rank does not use.
  std::string Input(int rank) const;
  std::string Expected(int rank) const;

  // Compares `result` with Expected(rank), and describes the first difference.
  // Returns an empty string if the result is right. A floating-point average
  // may differ by rounding; everything else must match bit for bit.
  std::string Judge(int rank, std::string_view result) const;

  // Returns the offset, in elements, of the part of `rank` within the tensor
  // that holds all parts. A gather or scatter in place puts the rank's smaller
  // tensor there.
  int64_t OwnOffset(int rank) const;

  // Issues the collective on `group`. If has_one_tensor(), `output` is ignored.
  Future<> Issue(const c10d::ProcessGroup& group, const Tensor& input,
                 const Tensor& output) const;

  // Returns the fields as text, for a failure message.
  std::string Describe() const;

  c10d::OpKind kind;
  // Whether the ranks' parts differ in size, so that the call passes counts.
  bool uneven = false;
  int ranks = 1;
  int root = 0;
  // The number of elements in each rank's part. Uneven parts range from none to
  // a third more than this.
  int64_t count = 7;
  DType dtype = DType::kInt32;
  ReduceOp op = ReduceOp::kSum;

 private:
  // Returns the number of elements in the part that rank `from` gives to rank
  // `to`.
  int64_t Count(int from, int to) const;
  // Returns where the part for rank `to` starts in the input of rank `from`, in
  // elements.
  int64_t OffsetInInput(int from, int to) const;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_CONFORMANCE_REFERENCE_H_
