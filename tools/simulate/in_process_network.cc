#include "tandem/tools/simulate/in_process_network.h"

#include <algorithm>
#include <utility>

#include "tandem/core/status.h"

namespace tandem::simulate {

using c10d::net::Channel;
using c10d::net::Message;

class InProcessNetwork::Endpoint final : public c10d::net::Transport {
 public:
  Endpoint(InProcessNetwork& network, int rank)
      : network_(network), rank_(rank) {}

  void Post(Message& message) override { network_.Post(rank_, message); }

  absl::StatusOr<bool> Poll(Channel /*channel*/) override {
    TANDEM_RETURN_IF_ERROR(error);
    return std::exchange(has_moved, false);
  }

  absl::Status CheckLink(int peer, Channel /*channel*/,
                         bool /*sends*/) override {
    return network_.endpoints_[peer]->is_aborted
               ? absl::UnavailableError("it was closed")
               : absl::OkStatus();
  }

  void PrepareToSleep(Channel /*channel*/) override {}
  void Flush(Deadline /*deadline*/) override {}
  void Abort() override { is_aborted = true; }

  bool has_moved = false;
  bool is_aborted = false;
  absl::Status error;
  Cost cost;

 private:
  InProcessNetwork& network_;
  const int rank_;
};

InProcessNetwork::InProcessNetwork(int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    endpoints_.push_back(std::make_unique<Endpoint>(*this, rank));
  }
}

InProcessNetwork::~InProcessNetwork() = default;

c10d::net::Transport& InProcessNetwork::transport(int rank) {
  return *endpoints_[rank];
}

const InProcessNetwork::Cost& InProcessNetwork::cost(int rank) const {
  return endpoints_[rank]->cost;
}

void InProcessNetwork::ResetCosts() {
  for (const auto& endpoint : endpoints_) endpoint->cost = {};
}

void InProcessNetwork::Post(int rank, Message& message) {
  Cost& cost = endpoints_[rank]->cost;
  cost.peers.insert(message.peer);
  if (message.sends) {
    ++cost.messages_sent;
    cost.bytes_sent[message.peer] += message.bytes.size();
  }
  // The messages of a rank that has aborted may be gone.
  if (endpoints_[message.peer]->is_aborted) return;
  const Key key = message.sends ? Key(rank, message.peer, message.channel)
                                : Key(message.peer, rank, message.channel);
  Link& link = links_[key];
  const bool was_ready = !link.sends.empty() && !link.receives.empty();
  (message.sends ? link.sends : link.receives).Push(message);
  if (!was_ready && !link.sends.empty() && !link.receives.empty()) {
    ready_.push_back(key);
  }
}

std::vector<int> InProcessNetwork::DeliverRound(std::mt19937* random) {
  std::vector<int> woken;
  for (const Key& key : std::exchange(ready_, {})) {
    const auto [from, to, channel] = key;
    if (endpoints_[from]->is_aborted || endpoints_[to]->is_aborted) continue;
    if (random != nullptr && (*random)() % 2 == 0) {
      ready_.push_back(key);
      continue;
    }
    Deliver(key);
    for (const int rank : {from, to}) {
      endpoints_[rank]->has_moved = true;
      woken.push_back(rank);
    }
  }
  return woken;
}

void InProcessNetwork::Deliver(const Key& key) {
  Link& link = links_[key];
  while (!link.sends.empty() && !link.receives.empty()) {
    const Message& send = *link.sends.front();
    const Message& receive = *link.receives.front();
    if (send.bytes.size() > receive.bytes.size()) {
      endpoints_[send.peer]->error =
          DataLoss("rank %d sent %d bytes to a receive of %d", receive.peer,
                   send.bytes.size(), receive.bytes.size());
      return;
    }
    std::ranges::copy(send.bytes, receive.bytes.begin());
    link.sends.CompleteFront();
    link.receives.CompleteFront();
  }
  if (link.sends.empty() && link.receives.empty()) links_.erase(key);
}

}  // namespace tandem::simulate
