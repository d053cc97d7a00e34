// Tests the parts that bound a store server's memory and time, without sockets.

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/c10d/store/server/input_buffer.h"
#include "tandem/c10d/store/server/key_table.h"
#include "tandem/c10d/store/server/transit_allowance.h"
#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

class TransitAllowanceTest : public ::testing::Test {
 protected:
  struct Holder final : TransitAllowance::Holder {
    void Evict(const absl::Status& /*reason*/) override { evicted = true; }

    bool evicted = false;
  };

  // Returns whether a holder may have `charge` beyond its uncharged bytes.
  bool Ask(TransitAllowance& allowance, int holder, size_t charge) {
    return allowance
        .Charge(holders_[holder], TransitAllowance::kUnchargedBytes + charge)
        .ok();
  }

  // Returns an x for each holder that has been evicted, and a dot for others.
  std::string Evicted() const {
    std::string marks;
    for (const Holder& holder : holders_) marks += holder.evicted ? 'x' : '.';
    return marks;
  }

  std::array<Holder, 4> holders_;
};

TEST_F(TransitAllowanceTest, StalledHoldersGoLargestFirst) {
  TransitAllowance allowance(100, /*stall_time=*/absl::ZeroDuration());
  ASSERT_TRUE(Ask(allowance, 0, 10) && Ask(allowance, 1, 30) &&
              Ask(allowance, 2, 20));
  EXPECT_FALSE(Ask(allowance, 3, 101));
  EXPECT_EQ(Evicted(), "....");
  EXPECT_TRUE(Ask(allowance, 3, 90));
  EXPECT_EQ(Evicted(), ".xx.");
}

TEST_F(TransitAllowanceTest, ActiveHoldersYieldOnlyToTheirLike) {
  TransitAllowance allowance(100, /*stall_time=*/absl::InfiniteDuration());
  ASSERT_TRUE(Ask(allowance, 0, 20) && Ask(allowance, 1, 70));
  EXPECT_FALSE(Ask(allowance, 2, 90));
  EXPECT_EQ(Evicted(), "....");
  EXPECT_TRUE(Ask(allowance, 3, 80));
  EXPECT_TRUE(Ask(allowance, 2, 0));
  EXPECT_EQ(Evicted(), ".x..");
  allowance.Release(holders_[3]);
  EXPECT_TRUE(Ask(allowance, 0, 100));
  EXPECT_EQ(Evicted(), ".x..");
}

TEST(KeyTableTest, ARequestThatGetsNoRoomAllocatesAndChangesNothing) {
  using enum protocol::Opcode;
  struct Client final : KeyTable::Client {
    void OnWoken() override {}
    absl::Status MakeRoom(size_t bytes) override {
      return bytes < 1000 ? absl::OkStatus()
                          : absl::ResourceExhaustedError("no room");
    }
  };
  KeyTable table;
  Client client;
  const std::string text(1000, 'x');
  const std::string_view big = text;
  ASSERT_OK(table.Handle({.number = protocol::kMagic}, client));
  ASSERT_OK(table.Handle({kMultiSet, {"a", big}, {big, ""}}, client));
  ASSERT_OK(table.Handle({kQueuePush, {"q"}, {big}}, client));
  const size_t bytes = table.bytes();
  for (const protocol::Request& request :
       std::vector<protocol::Request>{{kGet, {"a"}},
                                      {kListKeys},
                                      {kQueuePop, {"q"}},
                                      {kAppend, {"a"}, {big}},
                                      {kCompareSet, {"b"}, {big, big}},
                                      {kWait, {"b", "c", "d", "e"}}}) {
    EXPECT_THAT(table.Handle(request, client),
                test::FailsWith(absl::StatusCode::kResourceExhausted, "room"));
    EXPECT_LT(client.output().capacity() + client.awaited_bytes(), 100);
    EXPECT_EQ(table.bytes(), bytes);
  }
}

TEST(ParseRequestTest, ARequestThatTricklesInIsNotParsedAgainForEachByte) {
  constexpr size_t kKeys = 100;
  std::string bytes;
  protocol::Put(bytes, protocol::Opcode::kMultiSet);
  protocol::Put<uint64_t>(bytes, kKeys);
  for (size_t i = 0; i < 2 * kKeys; ++i) {
    protocol::PutBytes(bytes, std::to_string(i));
  }
  InputBuffer input;
  protocol::Request request;
  protocol::ParseProgress progress;
  for (int repeat = 0; repeat < 2; ++repeat) {
    for (const char& byte : bytes) {
      ASSERT_GT(protocol::ParseRequest(input.view(), request, progress).value(),
                input.size());
      ASSERT_LE(request.keys.size(), 2);
      ASSERT_OK(input.Append({&byte, 1}));
    }
    ASSERT_EQ(protocol::ParseRequest(input.view(), request, progress).value(),
              bytes.size());
    ASSERT_EQ(request.keys.size(), kKeys);
    EXPECT_EQ(request.keys.front(), "0");
    EXPECT_EQ(request.values.back(), "199");
    input.RemovePrefix(bytes.size());
  }
}

}  // namespace
}  // namespace tandem::c10d
