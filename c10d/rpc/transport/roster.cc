#include "tandem/c10d/rpc/transport/roster.h"

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/algorithms/topology.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/c10d/net/connection/address.h"
#include "tandem/c10d/rendezvous/rendezvous.h"
#include "tandem/core/os/limits.h"

namespace tandem::c10d::rpc::internal {
namespace {

// How long the I/O thread keeps polling after an event before it sleeps. One
// frame is usually soon followed by another, and waking an idle core takes
// longer than a call on one host.
constexpr absl::Duration kBusyPollTime = absl::Microseconds(100);

// Exchanges every worker's name and options through the store, and fills in the
// names and the limits of `roster`. Returns whether any worker insists on
// TCP. Fails if two workers have the same name.
absl::StatusOr<bool> ExchangeWorkerInfo(Rendezvous& rendezvous,
                                        const AgentOptions& options,
                                        Roster& roster) {
  const std::string name = options.name.empty()
                               ? absl::StrFormat("worker%d", roster.rank)
                               : options.name;
  TANDEM_ASSIGN_OR_RETURN(
      const std::vector<std::string> records,
      rendezvous.Exchange(absl::StrFormat("%d %d %d %s", options.always_use_tcp,
                                          options.max_message_bytes,
                                          BacklogLimit(options), name)));
  bool wants_tcp = false;
  for (const std::string& record : records) {
    const std::vector<std::string> fields =
        absl::StrSplit(record, absl::MaxSplits(' ', 3));
    size_t message_bytes = 0;
    size_t backlog_bytes = 0;
    if (fields.size() != 4 || !absl::SimpleAtoi(fields[1], &message_bytes) ||
        !absl::SimpleAtoi(fields[2], &backlog_bytes)) {
      return DataLoss("the store holds a damaged record of rank %d",
                      roster.names.size());
    }
    if (const auto other = std::ranges::find(roster.names, fields[3]);
        other != roster.names.end()) {
      return FailedPrecondition("ranks %d and %d are both named \"%s\"",
                                other - roster.names.begin(),
                                roster.names.size(), fields[3]);
    }
    wants_tcp |= fields[0] == "1";
    roster.max_message_bytes =
        std::min(roster.max_message_bytes, message_bytes);
    roster.max_backlog_bytes =
        std::min(roster.max_backlog_bytes, backlog_bytes);
    roster.names.push_back(fields[3]);
  }
  return wants_tcp;
}

// Exchanges names, limits and addresses with all workers, and starts to listen.
absl::StatusOr<Roster> MakeRoster(Rendezvous& rendezvous,
                                  const AgentOptions& options) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          rendezvous.members());
  Roster roster = {rendezvous.rank(),
                   options.max_message_bytes,
                   BacklogLimit(options),
                   {members.begin(), members.end()}};
  TANDEM_ASSIGN_OR_RETURN(const bool wants_tcp,
                          ExchangeWorkerInfo(rendezvous, options, roster));
  roster.neighbours =
      algorithms::Topology::Flat(rendezvous.size()).NeighboursOf(roster.rank);

  // Each link takes a socket, and a local one two pools as well. Only the links
  // to the neighbours are certain to be made.
  size_t descriptors = net::Connector::kOwnDescriptors;
  for (const int peer : roster.neighbours) {
    const bool is_local =
        !wants_tcp && members[peer].IsLocalTo(members[roster.rank]);
    descriptors += is_local ? 3 : 1;
  }
  TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
      descriptors,
      absl::StrFormat("an RPC job of %d workers", members.size())));

  net::Connector::Options listening = {.uses_local_sockets = !wants_tcp,
                                       .loop = {.thread_name = "tandem-rpc"}};
  // If a CPU quota leaves this worker less than a core, polling would use up
  // time that the others need.
  if (QuotaShare(members, roster.rank) >= 1) {
    listening.loop.busy_poll_time = kBusyPollTime;
  }
  if (wants_tcp || !AreOnOneHost(members)) {
    TANDEM_ASSIGN_OR_RETURN(listening.address,
                            net::ChooseAddress(rendezvous, options.network));
  }
  TANDEM_ASSIGN_OR_RETURN(roster.connector,
                          net::Connector::Create(rendezvous, listening));
  return roster;
}

}  // namespace

size_t BacklogLimit(const AgentOptions& options) {
  const size_t quarter = std::max(options.max_message_bytes, size_t{16} << 20);
  return options.max_backlog_bytes.value_or(
      4 * std::min(quarter, UsableMemoryBytes() / 16));
}

absl::Status MeetWorkers(
    const AgentOptions& options,
    absl::FunctionRef<absl::Status(Roster, Deadline)> start,
    absl::FunctionRef<bool()> has_lost_a_peer) {
  TANDEM_ASSIGN_OR_RETURN(const Placement placement,
                          ChoosePlacement(options.rank, options.size));
  TANDEM_ASSIGN_OR_RETURN(
      const std::shared_ptr<Rendezvous> rendezvous,
      Rendezvous::Join({placement, options.creation_timeout, options.store,
                        "rpc/" + options.job}));
  absl::StatusOr<Roster> roster = MakeRoster(*rendezvous, options);
  absl::Status status = roster.ok()
                            ? start(*std::move(roster), rendezvous->deadline())
                            : roster.status();
  if (status.ok()) status = rendezvous->PassFinalBarrier();
  status = rendezvous->Diagnose(status);
  // If this process hosts the store, Leave waits for the other workers to
  // finish with it. This check ends that wait if one of them has gone.
  const auto check_peers = [&] {
    return status.ok() && !has_lost_a_peer() ? absl::OkStatus()
                                             : absl::UnavailableError("");
  };
  rendezvous->Leave(status, check_peers).IgnoreError();
  return status;
}

}  // namespace tandem::c10d::rpc::internal
