// What a store's client reads.

#include <memory>

#include "tandem/c10d/store/client/connection_pool.h"
#include "tandem/c10d/store/wire_store.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

class Script final : public c10d::StoreConnection {
 public:
  explicit Script(Input& input) : input_(input) {}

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

class ScriptedStore final : public c10d::WireStore {
 public:
  explicit ScriptedStore(Input& input)
      : WireStore(
            "of the fuzzer", absl::Seconds(1),
            std::make_unique<c10d::ConnectionPool>(
                [&input](Deadline) { return std::make_unique<Script>(input); },
                std::make_unique<Script>(input))) {}
};

absl::Status Call(c10d::Store& store, int choice) {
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
  ScriptedStore store(input);
  for (int calls = 0; calls < 8 && !input.empty(); ++calls) {
    Call(store, input.Next()).IgnoreError();
  }
}

}  // namespace tandem::fuzz
