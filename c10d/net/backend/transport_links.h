#ifndef TANDEM_C10D_NET_BACKEND_TRANSPORT_LINKS_H_
#define TANDEM_C10D_NET_BACKEND_TRANSPORT_LINKS_H_

#include <array>
#include <cstddef>
#include <utility>

#include "absl/container/node_hash_map.h"
#include "tandem/c10d/matching/message_matcher.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/net/transport/transport.h"

namespace tandem::c10d::net {

// The Links of a MessageMatcher, on the channel kTransfers of a Transport. Each
// header and each payload is one message. The first Write or Read of it posts
// it, and a later one returns all its bytes once a Poll has completed it.
//
// Thread-compatible.
class TransportLinks final : public Links {
 public:
  TransportLinks(Transport& transport, FailureDetector& detector)
      : transport_(transport), detector_(detector) {}

  size_t Write(int peer, Bytes bytes, Bytes next) override {
    Peer& state = peers_[peer];
    if (state.sends_posted == 0) {
      if (!std::exchange(state.is_watched, true)) detector_.Watch(peer);
      // A send that no one will read must not succeed. Stalling it lets the
      // backend's CheckPeers report the cause.
      if (detector_.HasLeft(peer)) return 0;
      // Posting both lets the transport send them in one piece.
      for (const Bytes each : {bytes, next}) {
        if (each.empty()) continue;
        Post(state.sends[state.sends_posted++], peer, true, each);
      }
    }
    if (!state.sends[state.sends_returned].done) return 0;
    if (++state.sends_returned == state.sends_posted) {
      state.sends_posted = state.sends_returned = 0;
    }
    return bytes.size();
  }

  size_t Read(int peer, Bytes bytes) override {
    Peer& state = peers_[peer];
    if (!state.is_receiving) Post(state.receive, peer, false, bytes);
    state.is_receiving = !state.receive.done;
    return state.is_receiving ? 0 : bytes.size();
  }

  bool HasEnded(int peer, bool sends) const override {
    const auto state = peers_.find(peer);
    const bool has_posted_sends =
        state != peers_.end() && state->second.sends_posted > 0;
    if (sends && !has_posted_sends && detector_.HasLeft(peer)) return true;
    return !transport_.CheckLink(peer, Channel::kTransfers, sends).ok();
  }

 private:
  struct Peer {
    // A header and its payload, how many of them are posted, and of how many
    // Write has returned the bytes.
    std::array<Message, 2> sends;
    size_t sends_posted = 0;
    size_t sends_returned = 0;
    // Whether the failure detector has been told to learn of its close.
    bool is_watched = false;

    Message receive;
    bool is_receiving = false;
  };

  void Post(Message& message, int peer, bool sends, Bytes bytes) {
    message = {peer, Channel::kTransfers, sends, bytes};
    transport_.Post(message);
  }

  Transport& transport_;
  FailureDetector& detector_;
  absl::node_hash_map<int, Peer> peers_;
};

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_BACKEND_TRANSPORT_LINKS_H_
