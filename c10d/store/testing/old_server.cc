#include "tandem/c10d/store/testing/old_server.h"

#include <poll.h>

#include <array>
#include <utility>
#include <vector>

#include "tandem/c10d/store/wire/protocol.h"
#include "tandem/core/os/socket.h"

namespace tandem::test {
namespace {

using c10d::protocol::Opcode;

constexpr char kLoopback[] = "127.0.0.1";

// How often the threads check whether they should stop.
constexpr int kStopCheckMillis = 10;

Deadline InAMinute() { return Deadline::After(absl::Minutes(1)); }

bool HasEmptyKeyList(const c10d::protocol::Request& request) {
  const Opcode opcode = request.opcode;
  return request.keys.empty() &&
         (opcode == Opcode::kCheck || opcode == Opcode::kWait ||
          opcode == Opcode::kMultiGet || opcode == Opcode::kMultiSet);
}

// Returns the bytes that `socket` has ready, or nothing if it has hung up.
std::string ReceiveReady(const Fd& socket) {
  std::string bytes(4096, '\0');
  bytes.resize(
      ReceiveSome(socket, absl::MakeSpan(bytes), InAMinute()).value_or(0));
  return bytes;
}

}  // namespace

OldServer::OldServer(OldServerOptions options)
    : options_(options),
      server_(c10d::TcpStoreServer::Start(kLoopback).value()),
      keys_(c10d::TcpStore::Connect(kLoopback, server_->port()).value()),
      listener_(ListenTcp(kLoopback).value()),
      acceptor_([this](const std::stop_token& stop) { AcceptClients(stop); }) {}

std::shared_ptr<c10d::TcpStore> OldServer::Connect() const {
  return c10d::TcpStore::Connect(kLoopback, listener_.port).value();
}

void OldServer::AcceptClients(const std::stop_token& stop) {
  std::vector<std::jthread> relays;
  while (!stop.stop_requested()) {
    absl::StatusOr<Fd> client =
        AcceptTcp(listener_.socket,
                  Deadline::After(absl::Milliseconds(kStopCheckMillis)));
    if (!client.ok()) continue;
    relays.emplace_back(&OldServer::Relay, this, stop, *std::move(client));
  }
}

void OldServer::Relay(const std::stop_token& stop, const Fd& client) {
  const Fd upstream =
      ConnectTcp(kLoopback, server_->port(), InAMinute()).value();
  std::string input;
  while (!stop.stop_requested()) {
    std::array<pollfd, 2> ready = {
        {{client.get(), POLLIN}, {upstream.get(), POLLIN}}};
    poll(ready.data(), ready.size(), kStopCheckMillis);
    if (ready[1].revents != 0) {
      const std::string reply = ReceiveReady(upstream);
      if (reply.empty() || !Send(client, reply, InAMinute()).ok()) return;
    }
    if (ready[0].revents != 0) {
      const std::string bytes = ReceiveReady(client);
      input += bytes;
      ++receives_;
      if (bytes.empty() || !ForwardRequests(input, upstream)) return;
    }
  }
}

bool OldServer::ForwardRequests(std::string& input, const Fd& upstream) {
  c10d::protocol::Request request;
  while (true) {
    const size_t length = c10d::protocol::ParseRequest(input, request).value();
    if (length > input.size()) return true;
    const auto is_first_key_set = [&] {
      return keys_->Check({std::string(request.keys[0].substr(1))}).value();
    };
    if (static_cast<int>(request.opcode) > options_.last_opcode ||
        HasEmptyKeyList(request) ||
        (!options_.reads_missing_keys && request.opcode == Opcode::kMultiGet &&
         !is_first_key_set())) {
      ++refusals_;
      return false;
    }
    // Spoil the key with which the client asks for that feature.
    if (!options_.reads_missing_keys && request.opcode == Opcode::kCheck &&
        request.keys[0] == c10d::protocol::kReadsMissingKeys) {
      input[length - 1] = '?';
    }
    // A WAIT that is dropped never ends, but can still be cancelled.
    const bool drop = !options_.wakes_waiters &&
                      request.opcode == Opcode::kWait && !is_first_key_set();
    if (!drop && !Send(upstream, input.substr(0, length), InAMinute()).ok()) {
      return false;
    }
    input.erase(0, length);
  }
}

}  // namespace tandem::test
