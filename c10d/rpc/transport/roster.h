// How agents find each other through the store.

#ifndef TANDEM_C10D_RPC_TRANSPORT_ROSTER_H_
#define TANDEM_C10D_RPC_TRANSPORT_ROSTER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/net/connection/connector.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/core/deadline.h"

namespace tandem::c10d::rpc::internal {

// What one worker has learnt of all the others, and its means to reach them.
struct Roster {
  int rank = 0;

  // The smallest values that any worker gave for these two options.
  size_t max_message_bytes = 0;
  size_t max_backlog_bytes = 0;

  // These two are indexed by rank.
  std::vector<Member> members;
  std::vector<std::string> names;

  // The ranks to which this worker connects at creation, about log N of them.
  std::vector<int> neighbours;

  // Listens already, and has made no connection yet.
  std::unique_ptr<net::Connector> connector;
};

// Returns AgentOptions::max_backlog_bytes, or its default.
size_t BacklogLimit(const AgentOptions& options);

// Meets the other workers through the store, which is no longer needed on
// return.
//
// It gives the roster and the creation's deadline to `start` before the last
// barrier, so an error from `start` reaches every worker. Once that barrier is
// passed, `has_lost_a_peer` tells the store's host when to stop waiting for the
// others.
absl::Status MeetWorkers(
    const AgentOptions& options,
    absl::FunctionRef<absl::Status(Roster, Deadline)> start,
    absl::FunctionRef<bool()> has_lost_a_peer);

}  // namespace tandem::c10d::rpc::internal

#endif  // TANDEM_C10D_RPC_TRANSPORT_ROSTER_H_
