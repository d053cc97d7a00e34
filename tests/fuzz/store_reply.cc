// Fuzzes the store client's handling of replies. The input chooses a series of
// Store calls, and supplies every byte that the "server" sends back. The calls
// may fail, but must not crash or hang.

#include <memory>

#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/wire_store.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

// A connection that discards requests, and takes its replies, their division
// into reads, timeouts and hang-ups from the fuzzer's input.
class FuzzedConnection final : public c10d::StoreConnection {
 public:
  explicit FuzzedConnection(Input& input) : input_(input) {}

  absl::Status Send(std::string_view /*request*/) override {
    return absl::OkStatus();
  }
  void Interrupt() override {}

 private:
  absl::StatusOr<bool> AwaitReply() override { return input_.Next() != 1; }
  absl::StatusOr<size_t> ReceiveSome(absl::Span<char> buffer) override {
    const size_t count =
        input_.Take(std::min<size_t>(input_.Next(), buffer.size()))
            .copy(buffer.data(), buffer.size());
    if (count == 0) return absl::UnavailableError("it hung up");
    return count;
  }

  Input& input_;
};

// A store client whose connections are all FuzzedConnections.
class FuzzedStore final : public c10d::WireStore {
 public:
  explicit FuzzedStore(Input& input)
      : WireStore("of the fuzzer", absl::Seconds(1),
                  std::make_unique<c10d::ConnectionPool>(
                      [&input](Deadline) {
                        return std::make_unique<FuzzedConnection>(input);
                      },
                      std::make_unique<FuzzedConnection>(input))) {}
};

// Makes the call on `store` that `choice` selects, and returns its status.
absl::Status MakeStoreCall(c10d::Store& store, int choice) {
  constexpr absl::Duration kTimeout = absl::Seconds(1);
  switch (choice % 10) {
    case 0:
      return store.Set("key", "value");
    case 1:
      return store.Get("key").status();
    case 2:
      return store.Add("key", 1).status();
    case 3:
      return store.CompareSet("key", "", "value").status();
    case 4:
      return store.Check({"key"}).status();
    case 5:
      return store.Delete("key").status();
    case 6:
      return store.ListKeys().status();
    case 7:
      return store.MultiGet({"a", "b"}, kTimeout).status();
    case 8:
      return store.QueuePop("key", kTimeout).status();
    default:
      return store.Barrier("key", 2, kTimeout);
  }
}

}  // namespace

void Fuzz(Input input) {
  FuzzedStore store(input);
  for (int calls = 0; calls < 8 && !input.empty(); ++calls) {
    MakeStoreCall(store, input.Next()).IgnoreError();
  }
}

}  // namespace tandem::fuzz
