#ifndef TANDEM_TOOLS_SIMULATE_IN_PROCESS_NETWORK_H_
#define TANDEM_TOOLS_SIMULATE_IN_PROCESS_NETWORK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "tandem/c10d/net/transport/transport.h"

namespace tandem::simulate {

// The Transports of any number of ranks in one thread. Messages move only when
// the owner calls DeliverRound, so a run is repeatable, and its rounds can be
// counted.
//
// It is as strict as a Transport may be: a send completes only once its receive
// is posted, and is read only then. A plan that relies on buffering deadlocks,
// and one that changes a message's bytes too soon gives a wrong result.
//
// Thread-compatible.
class InProcessNetwork {
 public:
  // What one rank has used since the last ResetCosts.
  struct Cost {
    absl::flat_hash_set<int> peers;  // That it has sent to or received from.
    int64_t messages_sent = 0;
    absl::flat_hash_map<int, size_t> bytes_sent;  // By peer.
  };

  explicit InProcessNetwork(int ranks);
  ~InProcessNetwork();

  c10d::net::Transport& transport(int rank);

  // Moves the messages whose send and receive are both posted. With `random`,
  // each link is skipped half of the time. Returns the ranks that have had a
  // message completed, some perhaps twice.
  std::vector<int> DeliverRound(std::mt19937* random = nullptr);

  // Returns whether no message could move.
  bool is_idle() const { return ready_.empty(); }

  const Cost& cost(int rank) const;
  void ResetCosts();

 private:
  class Endpoint;

  // The sender, the receiver and the channel.
  using Key = std::tuple<int, int, c10d::net::Channel>;

  struct Link {
    c10d::net::MessageQueue sends;
    c10d::net::MessageQueue receives;
  };

  void Post(int rank, c10d::net::Message& message);

  // Moves all the matched messages of the link for `key`.
  void Deliver(const Key& key);

  std::vector<std::unique_ptr<Endpoint>> endpoints_;  // By rank.
  absl::flat_hash_map<Key, Link> links_;  // Only those that have messages.
  std::vector<Key> ready_;  // The links that have both a send and a receive.
};

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_IN_PROCESS_NETWORK_H_
