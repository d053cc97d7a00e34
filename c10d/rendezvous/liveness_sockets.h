#ifndef TANDEM_C10D_RENDEZVOUS_LIVENESS_SOCKETS_H_
#define TANDEM_C10D_RENDEZVOUS_LIVENESS_SOCKETS_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d {

// Shows the death of a rank while its group is being created, when the backend
// has no connections yet. Each rank connects to rank 0 as it arrives, by a
// local socket or else by TCP, and sends its number. A hang-up then tells rank
// 0 that the rank has ended, or tells the rank that rank 0 has.
//
// Only a connection that was made counts. A rank that cannot connect is not
// taken for dead, since a firewall may be the reason; it is just not watched.
// The connections wait in the listeners' backlogs until FindEndedRank, so a
// creation that never has to wait does not pay for accepting them.
//
// Thread-compatible.
class LivenessSockets {
 public:
  // Only ranks below this connect. That bounds rank 0's descriptors, and fits
  // the smallest backlog that a kernel has by default.
  static constexpr int kWatchedRanks = 128;

  // `attempt_id` names the sockets. Part of it is their secret.
  LivenessSockets(std::string attempt_id, int rank, int size)
      : attempt_id_(std::move(attempt_id)), rank_(rank), size_(size) {}

  // Listens on this rank's local socket. Rank 0 must. Another rank does so to
  // let its peers ask IsOnThisHost about it.
  absl::Status ListenLocally();

  // Returns whether this process reaches the local socket of `rank`.
  absl::StatusOr<bool> IsOnThisHost(int rank) const;

  // For rank 0: listens on the address from which this host reaches
  // `store_host`. Returns the endpoint for ConnectOverTcp, which has no spaces,
  // or an empty string if there is no such address.
  std::string ListenOnTcp(const std::string& store_host);

  // For the other ranks: connects to rank 0's local socket. Returns whether
  // rank 0 is on this host.
  absl::StatusOr<bool> ConnectLocally();

  // For the other ranks: connects to rank 0's `endpoint`, if that is possible.
  void ConnectOverTcp(const std::string& endpoint);

  // For the other ranks: tells rank 0 to watch this connection. Call it once
  // this process has won the claim to its rank.
  void Introduce();

  // Returns whether this rank has connected to rank 0, which proves that rank 0
  // was alive when this rank arrived.
  bool is_connected() const { return to_rank_zero_.is_open(); }

  // Returns a rank whose connection has hung up, if there is one. Never waits
  // for a rank that is alive.
  std::optional<int> FindEndedRank();

 private:
  // A connection that rank 0 has accepted.
  struct Caller {
    Fd socket;
    std::string greeting;  // As much of it as has arrived.
  };

  std::string LocalName(int rank) const;
  std::string Greeting(int rank) const;

  // Makes one attempt to connect to `tcp_endpoint_`.
  absl::StatusOr<Fd> ConnectToEndpoint() const;

  // The two halves of FindEndedRank, for the other ranks and for rank 0.
  bool HasRankZeroEnded();
  std::optional<int> FindEndedCaller();

  std::string attempt_id_;
  int rank_;
  int size_;  // Of the group.
  Fd local_listener_;
  Fd tcp_listener_;
  std::vector<Caller> callers_;
  Fd to_rank_zero_;
  std::string tcp_endpoint_;  // Empty unless `to_rank_zero_` uses TCP.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_LIVENESS_SOCKETS_H_
