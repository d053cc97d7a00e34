// Tests a group on the shm backend with very many transfers pending. The two
// ranks are threads of this process.

#include <memory>
#include <numeric>
#include <thread>
#include <vector>

#include "tandem/c10d/process_group.h"
#include "tandem/c10d/shm/shm.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

// Creates the shm backend, and checks that the scheduler will not have to
// search for its finished transfers.
absl::StatusOr<std::unique_ptr<Backend>> CreateReportingShm(
    BackendContext& context) {
  TANDEM_ASSIGN_OR_RETURN(auto backend, ShmBackend()(context));
  // The scheduler replaces this list with its own before any transfer begins.
  static std::vector<const Operation*> unused;
  EXPECT_TRUE(backend->ReportFinishedTo(unused));
  return backend;
}

// Rank 0 sends each of `values` with its index as the tag, in order. Rank 1
// then receives them in reverse.
void TransferInReverse(const std::shared_ptr<Store>& store, int rank,
                       std::vector<int32_t>& values) {
  ASSERT_OK_AND_ASSIGN(const ProcessGroup group,
                       ProcessGroup::Create({.rank = rank,
                                             .size = 2,
                                             .store = store,
                                             .backend = CreateReportingShm}));
  const auto count = static_cast<int>(values.size());
  std::vector<Future<>> futures(count);
  if (rank == 1) {
    EXPECT_OK(group.Barrier().Wait());
  }
  for (int i = 0; i < count; ++i) {
    const int tag = rank == 0 ? i : count - 1 - i;
    const Tensor value = Tensor::Borrow(absl::MakeSpan(&values[tag], 1));
    futures[i] =
        rank == 0 ? group.Send(value, 1, tag) : group.Recv(value, 0, tag);
  }
  if (rank == 0) {
    EXPECT_OK(group.Barrier().Wait());
  }
  EXPECT_OK(JoinAll(futures).Wait());
  EXPECT_OK(group.Close());
}

// This takes a fraction of a second. A search of the pending transfers for each
// message would make that minutes.
TEST(ManyTransfersTest, TagsAreReceivedInReverse) {
  std::vector<int32_t> sent(20'000);
  std::iota(sent.begin(), sent.end(), 1);
  std::vector<int32_t> received(sent.size());
  const std::shared_ptr<Store> store = std::make_shared<MemoryStore>();
  std::thread sender([&] { TransferInReverse(store, 0, sent); });
  TransferInReverse(store, 1, received);
  sender.join();
  EXPECT_EQ(received, sent);
}

}  // namespace
}  // namespace tandem::c10d
