// Tests Tandem's TcpStore client against PyTorch's server: it makes every call,
// and exits with an error if an answer is wrong. pytorch_store.py hosts the
// server, starts this program, and acts as the other worker.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(int, port, 0, "The server's port on 127.0.0.1.");

// Returns an error unless the StatusOr `call` holds `expected`.
#define TANDEM_REQUIRE(call, expected) \
  TANDEM_RETURN_IF_ERROR(Require(call, expected, #call))

namespace tandem {
namespace {

// Implements TANDEM_REQUIRE. `call` is the text of the call, for the message.
template <typename T, typename U>
absl::Status Require(const absl::StatusOr<T>& result, const U& expected,
                     const char* call) {
  TANDEM_RETURN_IF_ERROR(result.status());
  return *result == expected ? absl::OkStatus()
                             : DataLoss("%s gave a wrong answer", call);
}

absl::Status Main(const CommandLine& /*line*/) {
  constexpr absl::Duration kTimeout = absl::Seconds(30);
  TANDEM_ASSIGN_OR_RETURN(
      const auto store,
      c10d::TcpStore::Connect("127.0.0.1", absl::GetFlag(FLAGS_port),
                              {.timeout = kTimeout, .counts_as_worker = true}));
  TANDEM_REQUIRE(store->Get("from pytorch"), "hello");
  TANDEM_RETURN_IF_ERROR(store->Set("from tandem", "hel"));
  TANDEM_RETURN_IF_ERROR(store->Append("from tandem", "lo"));
  TANDEM_REQUIRE(store->Add("count", -3), -3);
  TANDEM_REQUIRE(store->CompareSet("count", "-3", "done"), "done");
  TANDEM_REQUIRE(store->Delete("count"), true);
  TANDEM_REQUIRE(store->Check({"count"}), false);
  if (!absl::IsDeadlineExceeded(
          store->Wait({"never"}, absl::Milliseconds(20)))) {
    return DataLoss("a wait did not time out");
  }
  const std::vector<std::string> values = {"", std::string(8 << 20, 'x')};
  TANDEM_RETURN_IF_ERROR(store->MultiSet({"a", "b"}, values));
  TANDEM_REQUIRE(store->MultiGet({"a", "b"}, kTimeout), values);
  // The fifth key is the count of workers, which ListKeys does not show.
  TANDEM_REQUIRE(store->NumKeys(), 5);
  TANDEM_ASSIGN_OR_RETURN(std::vector<std::string> keys, store->ListKeys());
  std::ranges::sort(keys);
  if (keys !=
      std::vector<std::string>{"a", "b", "from pytorch", "from tandem"}) {
    return DataLoss("ListKeys gave a wrong answer");
  }
  TANDEM_RETURN_IF_ERROR(store->QueuePush("queue", "first"));
  TANDEM_RETURN_IF_ERROR(store->QueuePush("queue", "second"));
  TANDEM_REQUIRE(store->QueueLength("queue"), 2);
  TANDEM_REQUIRE(store->QueuePop("queue", kTimeout), "first");
  TANDEM_RETURN_IF_ERROR(store->Set("ready", ""));
  return store->Barrier("end", 2, kTimeout);
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  return tandem::RunProgram(argc, argv, {.usage = "Tries a store's server."},
                            tandem::Main);
}
