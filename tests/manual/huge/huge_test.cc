// Tests collectives and transfers of more than 2^31 elements, a count that does
// not fit a signed 32-bit integer. It needs 9 GiB of memory.

#include <cstring>
#include <string>
#include <vector>

#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

constexpr int64_t kCount = (int64_t{1} << 31) + 1001;

// The tensors hold a pattern that repeats after this many bytes. The period
// divides no power of two, so an offset that has wrapped around shows.
constexpr size_t kPeriod = 1'000'003;

// Returns one period of the pattern. It is linear in `factor`: the patterns for
// 1 and 2 add up to that for 3.
std::string Pattern(int factor) {
  std::string bytes(kPeriod, '\0');
  for (size_t i = 0; i < kPeriod; ++i) {
    bytes[i] = static_cast<char>(i % 251 * factor);
  }
  return bytes;
}

void FillWithPattern(const Tensor& tensor, int factor) {
  const std::string pattern = Pattern(factor);
  for (size_t at = 0; at < tensor.nbytes(); at += kPeriod) {
    pattern.copy(tensor.data<char>() + at, tensor.nbytes() - at);
  }
}

// Returns whether `tensor` holds what FillWithPattern writes for `factor`.
bool HoldsPattern(const Tensor& tensor, int factor) {
  const std::string pattern = Pattern(factor);
  const std::string_view bytes(tensor.data<char>(), tensor.nbytes());
  for (size_t at = 0; at < bytes.size(); at += kPeriod) {
    if (!pattern.starts_with(bytes.substr(at, kPeriod))) return false;
  }
  return true;
}

// Runs an allgather, an allreduce and an exchange of messages on two ranks,
// with kCount bytes from each. Returns a 1 for each whose result was right.
absl::StatusOr<std::vector<int>> MoveHugeTensors(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const Tensor whole,
                          Tensor::Empty({2, kCount}, DType::kUInt8));
  const Tensor own = whole.Slice(0, rank.index(), rank.index() + 1).value();
  const Tensor other =
      whole.Slice(0, 1 - rank.index(), 2 - rank.index()).value();
  const int peer = 1 - rank.index();
  std::vector<int> correct;

  FillWithPattern(own, 1 + rank.index());
  TANDEM_RETURN_IF_ERROR(group.AllGather(own, whole).Wait());
  correct.push_back(HoldsPattern(other, 1 + peer) ? 1 : 0);
  TANDEM_RETURN_IF_ERROR(group.AllReduce(own).Wait());
  correct.push_back(HoldsPattern(own, 3) ? 1 : 0);
  TANDEM_RETURN_IF_ERROR(group
                             .Batch({c10d::PeerOp::Send(own, peer),
                                     c10d::PeerOp::Recv(other, peer)})
                             .Wait());
  correct.push_back(HoldsPattern(other, 3) ? 1 : 0);
  return correct;
}

TEST(HugeTest, MoreThanTwoToThe31Elements) {
  for (const char* backend : {"shm", "tcp", "gloo"}) {
    RanksOptions options(2);
    options.environment["TANDEM_BACKEND"] = backend;
    EXPECT_THAT(RunRanks(options, MoveHugeTensors),
                Each(IsOkAndHolds(ElementsAre(1, 1, 1))))
        << backend;
  }
}

}  // namespace
}  // namespace tandem::test
