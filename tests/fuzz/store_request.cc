// What a store's server reads, from two clients at once.

#include <array>
#include <string>

#include "tandem/c10d/store/server/key_table.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {
namespace {

namespace protocol = c10d::protocol;

struct Client final : c10d::KeyTable::Client {
  void OnWoken() override {}

  std::string input;
};

}  // namespace

void Fuzz(Input input) {
  constexpr size_t kMaxBytes = 2000;
  c10d::KeyTable table(kMaxBytes);
  std::array<Client, 2> clients;
  for (Client& client : clients) {
    Require(table.Handle({.number = protocol::kMagic}, client).ok());
  }
  protocol::Request request;
  while (!input.empty()) {
    Client& client = clients[input.Next() % 2];
    client.input += input.TakeSome();
    while (!client.input.empty()) {
      const absl::StatusOr<size_t> length =
          protocol::ParseRequest(client.input, request);
      if (length.ok() && *length > client.input.size()) break;
      const absl::Status status =
          length.ok() ? table.Handle(request, client) : length.status();
      if (!status.ok()) table.NoteRefusal(client, status);
      client.input.erase(0, length.value_or(SIZE_MAX));
      client.output().clear();
      // Each counter may pass the limit by its digits.
      Require(table.bytes() <= kMaxBytes + kMaxBytes / 128 * 20 &&
              table.empty() == (table.bytes() == 0));
    }
  }
  for (Client& client : clients) table.Disconnect(client);
}

}  // namespace tandem::fuzz
