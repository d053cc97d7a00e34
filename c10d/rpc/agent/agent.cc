// Implements the creation and destruction of Agent, from c10d/rpc/agent.h.

#include "tandem/c10d/rpc/agent.h"

#include "tandem/c10d/rpc/agent/agent_impl.h"
#include "tandem/c10d/rpc/transport/roster.h"

namespace tandem::c10d::rpc {
namespace {

using internal::BacklogLimit;

// Validates `options`, meets the other workers and connects to the neighbours.
absl::StatusOr<std::unique_ptr<Agent>> TryCreate(const AgentOptions& options) {
  constexpr size_t kMinMessageBytes = 4096;
  if (options.threads < 1 || options.max_message_bytes < kMinMessageBytes ||
      std::min(options.timeout, options.creation_timeout) <=
          absl::ZeroDuration()) {
    return InvalidArgument(
        "threads and the timeouts must be positive, and max_message_bytes at "
        "least %d",
        kMinMessageBytes);
  }
  constexpr size_t kMinBacklogBytes = 65536;
  if (options.max_handler_threads < 1 ||
      BacklogLimit(options) < kMinBacklogBytes) {
    return InvalidArgument(
        "max_handler_threads must be positive and max_backlog_bytes at least "
        "%d, but they are %d and %d",
        kMinBacklogBytes, options.max_handler_threads, BacklogLimit(options));
  }
  std::shared_ptr<internal::AgentImpl> impl;
  std::unique_ptr<Agent> agent;
  const auto start = [&](internal::Roster roster,
                         Deadline deadline) -> absl::Status {
    TANDEM_ASSIGN_OR_RETURN(impl, internal::AgentImpl::Create(roster, options));
    agent = std::make_unique<Agent>(impl);
    return impl->Connect(roster.neighbours, deadline);
  };
  TANDEM_RETURN_IF_ERROR(internal::MeetWorkers(
      options, start, [&] { return impl->HasLostAPeer(); }));
  return agent;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Agent>> Agent::Create(
    const AgentOptions& options) {
  absl::StatusOr<std::unique_ptr<Agent>> agent = TryCreate(options);
  TANDEM_RETURN_IF_ERROR(
      Annotate(agent.status(), "cannot create the RPC agent"));
  return agent;
}

Agent::~Agent() {
  ShutdownNow();
  impl().JoinThreads();
}

}  // namespace tandem::c10d::rpc
