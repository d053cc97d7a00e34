// Tests the stores of the C ABI, a store made of callbacks among them.

#include <cstdlib>
#include <string>

#include "tandem/tests/capi/c_handles.h"
#include "tandem/tests/capi/forwarding_store.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {
namespace {

// Frees `bytes`, and returns its value.
std::string Take(tandem_bytes* bytes) {
  std::string value(tandem_bytes_data(bytes), tandem_bytes_size(bytes));
  tandem_bytes_free(bytes);
  return value;
}

class CStoreTest : public ::testing::Test {
 protected:
  CStoreTest() {
    EXPECT_OK(StatusOf(tandem_store_server_start("127.0.0.1", 0, &server_)));
  }
  ~CStoreTest() override { tandem_store_server_stop(server_); }

  int port() const { return tandem_store_server_port(server_); }

 private:
  tandem_store_server* server_ = nullptr;
};

void ExpectToActAsAStore(tandem_store* store) {
  tandem_bytes* value = nullptr;
  EXPECT_THAT(StatusOf(tandem_store_get(store, "key", 5, &value)),
              FailsWith(absl::StatusCode::kDeadlineExceeded, "key"));
  EXPECT_OK(StatusOf(tandem_store_set(store, "key", "a\0", 2)));
  EXPECT_OK(StatusOf(tandem_store_append(store, "key", "b", 1)));
  EXPECT_OK(StatusOf(tandem_store_get(store, "key", TANDEM_FOREVER, &value)));
  EXPECT_EQ(Take(value), std::string("a\0b", 3));
  for (const char* desired : {"first", "later"}) {
    EXPECT_OK(StatusOf(tandem_store_compare_set(store, "vote", nullptr, 0,
                                                desired, 5, &value)));
    EXPECT_EQ(Take(value), "first");
  }
  int64_t total = 0;
  EXPECT_OK(StatusOf(tandem_store_add(store, "count", 2, &total)));
  EXPECT_OK(StatusOf(tandem_store_add(store, "count", 3, &total)));
  EXPECT_EQ(total, 5);
  for (const int expected : {1, 0}) {
    int existed = -1;
    EXPECT_OK(StatusOf(tandem_store_remove(store, "key", &existed)));
    EXPECT_EQ(existed, expected);
  }
  EXPECT_THAT(StatusOf(tandem_store_set(store, nullptr, "", 0)),
              FailsWith(absl::StatusCode::kInvalidArgument, "`key` is NULL"));
}

// This also covers the TCP store, to which the callbacks forward.
TEST_F(CStoreTest, CallbacksActAsAStore) {
  ExpectToActAsAStore(ConnectThroughCallbacks(port()).get());
}

TEST_F(CStoreTest, AFileActsAsAStore) {
  const std::string path = ::testing::TempDir() + "/c_store";
  Owned<tandem_store> store;
  ASSERT_OK(StatusOf(tandem_store_open_file(path.c_str(), 60'000, Out(store))));
  ExpectToActAsAStore(store.get());
}

absl::StatusOr<int> SumThroughCallbacks(const Rank& rank, int port) {
  Owned<tandem_store> store = ConnectThroughCallbacks(port);
  TANDEM_ASSIGN_OR_RETURN(const auto group, JoinInC({.rank = rank.index(),
                                                     .size = rank.size(),
                                                     .store = store.get()}));
  store.reset();  // The group keeps it alive.
  int sum = rank.index();
  TANDEM_RETURN_IF_ERROR(StatusOf(tandem_all_reduce(
      group.get(), &sum, 1, TANDEM_INT32, TANDEM_SUM, nullptr)));
  return sum;
}

TEST_F(CStoreTest, RanksMeetThroughCallbacksAndLeaveNoKeys) {
  EXPECT_THAT(RunRanks(3, SumThroughCallbacks, port()),
              ::testing::Each(IsOkAndHolds(3)));
  EXPECT_THAT(c10d::TcpStore::Connect("127.0.0.1", port()).value()->NumKeys(),
              IsOkAndHolds(0));
}

TEST_F(CStoreTest, ACallbacksErrorReachesTheCaller) {
  tandem_store_callbacks callbacks = ForwardingTo(nullptr);
  callbacks.set = [](void*, const char*, const void*, size_t) {
    return tandem_error_create(TANDEM_PERMISSION_DENIED, "read-only");
  };
  Owned<tandem_store> store;
  ASSERT_OK(StatusOf(tandem_store_from_callbacks(&callbacks, Out(store))));
  EXPECT_THAT(StatusOf(tandem_store_set(store.get(), "key", "", 0)),
              FailsWith(absl::StatusCode::kPermissionDenied, "read-only"));
  callbacks.add = nullptr;
  EXPECT_THAT(StatusOf(tandem_store_from_callbacks(&callbacks, Out(store))),
              FailsWith(absl::StatusCode::kInvalidArgument, "needs the callb"));
}

}  // namespace
}  // namespace tandem::test
