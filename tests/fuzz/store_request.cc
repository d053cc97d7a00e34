// Fuzzes the store server's parsing and handling of requests. The input is
// dealt in fragments to two clients of one KeyTable, so that one client can end
// the other's waits. The table's count of bytes must stay within its limit, and
// be zero exactly when the table is empty.

#include <array>
#include <string>

#include "tandem/c10d/store/server/key_table.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

namespace protocol = c10d::protocol;

struct Client final : c10d::KeyTable::Client {
  void OnWoken() override {}

  // Bytes that this client has sent and the table has not yet handled.
  std::string input;
  protocol::ParseProgress progress;
};

}  // namespace

void Fuzz(Input input) {
  constexpr size_t kMaxBytes = 2000;
  c10d::KeyTable table(kMaxBytes);
  std::array<Client, 2> clients;
  for (Client& client : clients) {
    // Send the opening VALIDATE, which is a Request's default opcode.
    Require(table.Handle({.number = protocol::kMagic}, client).ok());
  }
  protocol::Request request;
  while (!input.empty()) {
    Client& client = clients[input.Next() % 2];
    client.input += input.TakeSome();
    while (!client.input.empty()) {
      const absl::StatusOr<size_t> length =
          protocol::ParseRequest(client.input, request, client.progress);
      if (length.ok() && *length > client.input.size()) break;
      const absl::Status status =
          length.ok() ? table.Handle(request, client) : length.status();
      if (!status.ok()) table.RecordRefusal(client, status);
      client.input.erase(0, length.value_or(SIZE_MAX));
      client.output().clear();
      // A counter's digits, 20 at most, may exceed the limit. Each entry costs
      // at least 128 bytes, which bounds the number of counters.
      Require(table.bytes() <= kMaxBytes + kMaxBytes / 128 * 20 &&
              table.empty() == (table.bytes() == 0));
    }
  }
  for (Client& client : clients) table.Disconnect(client);
}

}  // namespace tandem::fuzz
