// Uses libtandem.so and the C++ API in one process. Each then has an Abseil and
// a Highway of its own, whose symbols have the very same names. Both groups sum
// a number, and then fail with an error, whose ranks are an Abseil payload.

#include <cstdint>
#include <iostream>

#include "tandem/c10d/c10d.h"
#include "tandem/tandem.h"

int main() {
  const auto ours = tandem::c10d::InitProcessGroup({.name = "C++"});
  tandem_group* theirs = nullptr;
  if (!ours.ok() || tandem_group_create(nullptr, &theirs) != nullptr) return 1;

  int32_t sum[] = {ours->rank() + 1};
  if (!ours->AllReduce(tandem::Tensor::Borrow(absl::MakeSpan(sum)))
           .Wait()
           .ok() ||
      tandem_all_reduce(theirs, sum, 1, TANDEM_INT32, TANDEM_SUM, nullptr) !=
          nullptr) {
    return 1;
  }

  // The ranks disagree on the count.
  const auto part = absl::MakeSpan(sum, ours->rank());
  const absl::Status status =
      ours->AllReduce(tandem::Tensor::Borrow(part)).Wait();
  tandem_error* const error = tandem_all_reduce(
      theirs, sum, ours->rank(), TANDEM_INT32, TANDEM_SUM, nullptr);
  std::cout << "the sum is " << sum[0] << ", with "
            << tandem::c10d::RanksAtFault(status).size() << " and "
            << tandem_error_ranks(error, nullptr) << " ranks at fault\n";
  tandem_error_free(error);
  tandem_group_release(theirs);
}
