// Counts that do not fit 32 bits.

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

// A period that divides no power of two shows a byte in the wrong place.
constexpr size_t kPeriod = 1'000'003;

std::string Period(int factor) {
  std::string bytes(kPeriod, '\0');
  for (size_t i = 0; i < kPeriod; ++i) {
    bytes[i] = static_cast<char>(i % 251 * factor);
  }
  return bytes;
}

void Fill(const Tensor& tensor, int factor) {
  const std::string period = Period(factor);
  for (size_t at = 0; at < tensor.nbytes(); at += kPeriod) {
    period.copy(tensor.data<char>() + at, tensor.nbytes() - at);
  }
}

bool Holds(const Tensor& tensor, int factor) {
  const std::string period = Period(factor);
  const std::string_view bytes(tensor.data<char>(), tensor.nbytes());
  for (size_t at = 0; at < bytes.size(); at += kPeriod) {
    if (!period.starts_with(bytes.substr(at, kPeriod))) return false;
  }
  return true;
}

absl::StatusOr<std::vector<int>> MoveHugeTensors(const Rank& rank) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::ProcessGroup group, rank.Join());
  TANDEM_ASSIGN_OR_RETURN(const Tensor whole,
                          Tensor::Empty({2, kCount}, DType::kUInt8));
  const Tensor own = whole.Slice(0, rank.index(), rank.index() + 1).value();
  const Tensor other =
      whole.Slice(0, 1 - rank.index(), 2 - rank.index()).value();
  const int peer = 1 - rank.index();
  std::vector<int> right;

  Fill(own, 1 + rank.index());
  TANDEM_RETURN_IF_ERROR(group.AllGather(own, whole).Wait());
  right.push_back(Holds(other, 1 + peer) ? 1 : 0);
  TANDEM_RETURN_IF_ERROR(group.AllReduce(own).Wait());
  right.push_back(Holds(own, 3) ? 1 : 0);
  TANDEM_RETURN_IF_ERROR(group
                             .Batch({c10d::PeerOp::Send(own, peer),
                                     c10d::PeerOp::Recv(other, peer)})
                             .Wait());
  right.push_back(Holds(other, 3) ? 1 : 0);
  return right;
}

TEST(HugeTest, MoreThanTwoToThe31Elements) {
  for (const char* backend : {"shm", "gloo"}) {
    RanksOptions options(2);
    options.environment["TANDEM_BACKEND"] = backend;
    EXPECT_THAT(RunRanks(options, MoveHugeTensors),
                Each(IsOkAndHolds(ElementsAre(1, 1, 1))))
        << backend;
  }
}

}  // namespace
}  // namespace tandem::test
