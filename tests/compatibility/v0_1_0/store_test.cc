// Uses what //c10d/store declared in release 0.1.0.

#include "tandem/c10d/store/store.h"

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/c10d/store/file_store.h"
#include "tandem/c10d/store/memory_store.h"
#include "tandem/c10d/store/prefix_store.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/c10d/store/wire_store.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {
namespace {

// A user's own store. It forwards every method to a MemoryStore.
class ForwardingStore final : public c10d::Store {
 public:
  using Strings = absl::Span<const std::string>;
  using Text = std::string_view;

  absl::Duration timeout() const override { return base_.timeout(); }
  absl::Status Set(Text key, Text value) override {
    return base_.Set(key, value);
  }
  absl::StatusOr<std::string> Get(Text key, absl::Duration timeout) override {
    return base_.Get(key, timeout);
  }
  absl::StatusOr<int64_t> Add(Text key, int64_t amount) override {
    return base_.Add(key, amount);
  }
  absl::Status Append(Text key, Text value) override {
    return base_.Append(key, value);
  }
  absl::StatusOr<std::string> CompareSet(Text key, Text expected,
                                         Text desired) override {
    return base_.CompareSet(key, expected, desired);
  }
  absl::StatusOr<bool> Check(Strings keys) override {
    return base_.Check(keys);
  }
  absl::Status Wait(Strings keys, absl::Duration timeout) override {
    return base_.Wait(keys, timeout);
  }
  absl::StatusOr<bool> Delete(Text key) override { return base_.Delete(key); }
  absl::StatusOr<std::vector<std::string>> ListKeys() override {
    return base_.ListKeys();
  }
  absl::StatusOr<int64_t> NumKeys() override { return base_.NumKeys(); }
  absl::Status MultiSet(Strings keys, Strings values) override {
    return base_.MultiSet(keys, values);
  }
  absl::StatusOr<std::vector<std::string>> MultiGet(
      Strings keys, absl::Duration timeout) override {
    return base_.MultiGet(keys, timeout);
  }
  absl::Status QueuePush(Text name, Text value) override {
    return base_.QueuePush(name, value);
  }
  absl::StatusOr<std::string> QueuePop(Text name,
                                       absl::Duration timeout) override {
    return base_.QueuePop(name, timeout);
  }
  absl::StatusOr<int64_t> QueueLength(Text name) override {
    return base_.QueueLength(name);
  }
  absl::Status Barrier(Text key, int64_t size,
                       absl::Duration timeout) override {
    return base_.Barrier(key, size, timeout);
  }

 private:
  c10d::MemoryStore base_{kTimeout};
};

// Calls every method of an empty store whose timeout is kTimeout. It leaves "1"
// at the key "a".
void CallEveryMethod(c10d::Store& store) {
  EXPECT_EQ(store.timeout(), kTimeout);
  EXPECT_TRUE(Succeeds(store.Set("a", "x")));
  EXPECT_TRUE(Succeeds(store.Append("a", "y")));
  EXPECT_EQ(store.Get("a").value(), "xy");
  EXPECT_EQ(store.CompareSet("a", "xy", "z").value(), "z");
  EXPECT_EQ(store.Get("a", kTimeout).value(), "z");
  EXPECT_EQ(store.ListKeys().value().at(0), "a");
  EXPECT_TRUE(Succeeds(store.MultiSet({"a", "b"}, {"1", "2"})));
  EXPECT_EQ(store.Add("b", 3).value(), 5);
  EXPECT_EQ(store.MultiGet({"a", "b"}, kTimeout).value().at(1), "5");
  EXPECT_TRUE(Succeeds(store.Wait({"a", "b"}, kTimeout)));
  EXPECT_EQ(store.NumKeys().value(), 2);
  EXPECT_TRUE(store.Delete("b").value());
  EXPECT_FALSE(store.Check({"b"}).value());
  EXPECT_TRUE(Succeeds(store.QueuePush("queue", "x")));
  EXPECT_EQ(store.QueueLength("queue").value(), 1);
  EXPECT_EQ(store.QueuePop("queue", kTimeout).value(), "x");
  EXPECT_TRUE(Succeeds(store.Barrier("barrier", 1, kTimeout)));
}

TEST(StoreTest, PrefixOnAStoreOfOnesOwn) {
  const std::shared_ptr<c10d::Store> base = std::make_shared<ForwardingStore>();
  c10d::PrefixStore prefixed("prefix", base);
  CallEveryMethod(prefixed);
  EXPECT_EQ(prefixed.Get("a").value(), base->Get("prefix/a").value());
}

TEST(StoreTest, Memory) {
  c10d::MemoryStore memory;
  c10d::WireStore& wire = memory;
  wire.Close();
  EXPECT_TRUE(absl::IsCancelled(memory.Get("a").status()));
}

TEST(StoreTest, File) {
  const std::string path = NewPath("store");
  const c10d::FileStoreOptions options = {.timeout = kTimeout,
                                          .reset_abandoned = true};
  CallEveryMethod(*c10d::FileStore::Open(path, options).value());
  EXPECT_EQ(c10d::FileStore::Open(path).value()->Get("a").value(), "1");
}

TEST(StoreTest, Tcp) {
  EXPECT_TRUE(c10d::TcpStoreServer::Start().ok());
  const c10d::TcpStoreServerOptions limits = {.max_connections = 8,
                                              .max_bytes = 1 << 20};
  const std::unique_ptr<c10d::TcpStoreServer> server =
      c10d::TcpStoreServer::Start("127.0.0.1", 0, limits).value();
  const c10d::TcpStoreOptions options = {.timeout = kTimeout,
                                         .connect_timeout = kTimeout,
                                         .handshake_timeout = kTimeout,
                                         .counts_as_worker = false};
  CallEveryMethod(
      *c10d::TcpStore::Connect("127.0.0.1", server->port(), options).value());
  const std::shared_ptr<c10d::TcpStore> client =
      c10d::TcpStore::Connect("127.0.0.1", server->port()).value();
  EXPECT_EQ(client->Get("a").value(), "1");
}

}  // namespace
}  // namespace tandem::compatibility
