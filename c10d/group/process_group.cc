// Implements c10d/process_group.h, except for what is in subgroup.cc and
// regroup.cc. Each operation only packs its arguments into a Request:
// State::Issue, in group_state.cc, validates and submits it.

#include "tandem/c10d/process_group.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/group/group_state.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns a span of just `tensor`, or an empty span if this rank does not use
// the tensor.
absl::Span<const Tensor> AsSpan(const Tensor& tensor, bool used = true) {
  return {&tensor, used ? size_t{1} : 0};
}

const Stream* StreamOrNull(const ProcessGroup::MaybeStream& stream) {
  return stream ? &*stream : nullptr;
}

}  // namespace

absl::StatusOr<ProcessGroup> ProcessGroup::Create(const InitOptions& options) {
  const State::Settings settings = {
      options.backend, options.flight_record_folder.empty()
                           ? ReadVariable("TANDEM_FLIGHT_RECORD_DIR")
                           : options.flight_record_folder};
  // The launcher's variables are about the group whose ranks it assigns.
  const bool is_placed_by_launcher = !options.rank && !options.size;
  Rendezvous::Options rendezvous = {
      .timeout = options.timeout,
      .store = options.store,
      .name = options.name,
      .creation_timeout = options.creation_timeout,
      .store_host = options.store_host,
      .member_key =
          is_placed_by_launcher ? ReadVariable(kMemberKeyVariable) : ""};
  const bool is_replacement = ReadVariable(kJoinVariable) == "1";
  const bool joins =
      options.join.value_or(is_placed_by_launcher && is_replacement);
  const auto create = [&]() -> absl::StatusOr<ProcessGroup> {
    if (joins) {
      if (!is_placed_by_launcher) {
        return InvalidArgument(
            "a process that joins gets its rank and size from the job, so the "
            "options must give neither");
      }
      return State::JoinRunningJob(std::move(rendezvous), settings,
                                   options.publish);
    }
    TANDEM_ASSIGN_OR_RETURN(rendezvous.placement,
                            ChoosePlacement(options.rank, options.size));
    return State::Form(std::move(rendezvous), settings, options.publish);
  };
  absl::StatusOr<ProcessGroup> group = create();
  const bool may_have_meant_to_join =
      is_replacement && !joins && absl::IsDeadlineExceeded(group.status());
  TANDEM_RETURN_IF_ERROR(Annotate(
      group.status(),
      may_have_meant_to_join
          ? "cannot create the process group (TANDEM_JOIN is 1, but its "
            "options ask for a new group, not to join the running job)"
          : "cannot create the process group"));
  return group;
}

int ProcessGroup::rank() const { return state_->rank(); }

int ProcessGroup::size() const { return state_->size(); }

std::string_view ProcessGroup::backend_name() const {
  return state_->scheduler().backend().name();
}

absl::StatusOr<absl::Span<const Member>> ProcessGroup::members() const {
  TANDEM_RETURN_IF_ERROR(state_->CheckNotInherited());
  return state_->rendezvous().members();
}

absl::StatusOr<std::shared_ptr<Store>> ProcessGroup::store() const {
  TANDEM_RETURN_IF_ERROR(state_->CheckNotInherited());
  return state_->rendezvous().ProgramStore();
}

int ProcessGroup::cores_per_rank() const {
  const auto all = members();
  return all.ok() ? std::max(static_cast<int>(CoreShare(*all, rank())), 1) : 1;
}

Allocator ProcessGroup::allocator() const {
  return state_->scheduler().backend().allocator();
}

allocator::Stats ProcessGroup::memory_stats() const {
  const auto caching = allocator::CachingAllocator::From(allocator());
  return caching ? caching->stats() : allocator::Stats();
}

void ProcessGroup::TrimMemory() const {
  const auto caching = allocator::CachingAllocator::From(allocator());
  if (caching) caching->Trim();
}

Future<> ProcessGroup::AllReduce(const Tensor& tensor, ReduceOp op,
                                 const MaybeStream& stream) const {
  return AllReduce(AsSpan(tensor), op, stream);
}

Future<> ProcessGroup::AllReduce(absl::Span<const Tensor> tensors, ReduceOp op,
                                 const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kAllReduce,
                        .op = op,
                        .input = tensors,
                        .output = tensors,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Reduce(const Tensor& tensor, int root, ReduceOp op,
                              const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kReduce,
                        .root = root,
                        .op = op,
                        .input = AsSpan(tensor),
                        .output = AsSpan(tensor, rank() == root),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Broadcast(const Tensor& tensor, int root,
                                 const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kBroadcast,
                        .root = root,
                        .input = AsSpan(tensor, rank() == root),
                        .output = AsSpan(tensor, rank() != root),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::AllGather(const Tensor& input, const Tensor& output,
                                 const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kAllGather,
                        .input = AsSpan(input),
                        .output = AsSpan(output),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::AllGather(const Tensor& input, const Tensor& output,
                                 Counts counts,
                                 const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kAllGather,
                        .input = AsSpan(input),
                        .output = AsSpan(output),
                        .counts = &counts,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Gather(const Tensor& input, const Tensor& output,
                              int root, const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kGather,
                        .root = root,
                        .input = AsSpan(input),
                        .output = AsSpan(output, rank() == root),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Gather(const Tensor& input, const Tensor& output,
                              int root, Counts counts,
                              const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kGather,
                        .root = root,
                        .input = AsSpan(input),
                        .output = AsSpan(output, rank() == root),
                        .counts = &counts,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Scatter(const Tensor& input, const Tensor& output,
                               int root, const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kScatter,
                        .root = root,
                        .input = AsSpan(input, rank() == root),
                        .output = AsSpan(output),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Scatter(const Tensor& input, const Tensor& output,
                               int root, Counts counts,
                               const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kScatter,
                        .root = root,
                        .input = AsSpan(input, rank() == root),
                        .output = AsSpan(output),
                        .counts = &counts,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::ReduceScatter(const Tensor& input, const Tensor& output,
                                     ReduceOp op,
                                     const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kReduceScatter,
                        .op = op,
                        .input = AsSpan(input),
                        .output = AsSpan(output),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::ReduceScatter(const Tensor& input, const Tensor& output,
                                     Counts counts, ReduceOp op,
                                     const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kReduceScatter,
                        .op = op,
                        .input = AsSpan(input),
                        .output = AsSpan(output),
                        .counts = &counts,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::AllToAll(const Tensor& input, const Tensor& output,
                                const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kAllToAll,
                        .input = AsSpan(input),
                        .output = AsSpan(output),
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::AllToAll(const Tensor& input, const Tensor& output,
                                Counts input_counts, Counts output_counts,
                                const MaybeStream& stream) const {
  return state_->Issue({.kind = OpKind::kAllToAll,
                        .input = AsSpan(input),
                        .output = AsSpan(output),
                        .counts = &input_counts,
                        .output_counts = &output_counts,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Barrier(const MaybeStream& stream) const {
  return state_->Issue(
      {.kind = OpKind::kBarrier, .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Issue(const Collective& collective,
                             const MaybeStream& stream) const {
  const OpKind kind = collective.kind;
  if (!IsCollective(kind)) {
    return Future<>(InvalidArgument("Issue: the kind %d is not a collective",
                                    static_cast<int>(kind)));
  }
  const bool is_rooted = kind == OpKind::kBroadcast ||
                         kind == OpKind::kReduce || kind == OpKind::kGather ||
                         kind == OpKind::kScatter;
  Request request = {.kind = kind,
                     .root = is_rooted ? collective.root : 0,
                     .op = Reduces(kind) ? collective.op : ReduceOp::kSum,
                     .stream = StreamOrNull(stream),
                     .timeout = collective.timeout};
  if (kind == OpKind::kBarrier || kind == OpKind::kRefused) {
    return state_->Issue(request);
  }

  // Leave out the list that this rank does not use, as the named methods do.
  const bool is_root = rank() == collective.root;
  const bool only_root_reads =
      kind == OpKind::kBroadcast || kind == OpKind::kScatter;
  const bool only_root_writes =
      kind == OpKind::kReduce || kind == OpKind::kGather;
  if (is_root || !only_root_reads) {
    request.input =
        kind <= OpKind::kReduce ? collective.output : collective.input;
  }
  if (is_root ? kind != OpKind::kBroadcast : !only_root_writes) {
    request.output = collective.output;
  }

  const bool gathers = kind == OpKind::kAllGather || kind == OpKind::kGather;
  const Counts& counts =
      gathers ? collective.output_counts : collective.input_counts;
  if (!counts.empty() || !collective.output_counts.empty()) {
    request.counts = &counts;
    request.output_counts = &collective.output_counts;
  }
  return state_->Issue(request);
}

Future<> ProcessGroup::Send(const Tensor& tensor, int to, int tag,
                            const MaybeStream& stream) const {
  const TransferRequest send = {&tensor, /*sends=*/true, to, tag};
  return state_->Issue({.kind = OpKind::kSend,
                        .transfers = {&send, 1},
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Recv(const Tensor& tensor, int from, int tag,
                            const MaybeStream& stream) const {
  const TransferRequest receive = {&tensor, /*sends=*/false, from, tag};
  return state_->Issue({.kind = OpKind::kRecv,
                        .transfers = {&receive, 1},
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::RecvFromAny(const Tensor& tensor, int* sender, int tag,
                                   const MaybeStream& stream) const {
  const TransferRequest receive = {&tensor, /*sends=*/false, kAnyRank, tag};
  return state_->Issue({.kind = OpKind::kRecv,
                        .transfers = {&receive, 1},
                        .sender = sender,
                        .stream = StreamOrNull(stream)});
}

Future<> ProcessGroup::Batch(absl::Span<const PeerOp> operations,
                             const MaybeStream& stream) const {
  std::vector<TransferRequest> transfers;
  transfers.reserve(operations.size());
  for (const PeerOp& operation : operations) {
    transfers.push_back(
        {&operation.tensor, operation.sends, operation.peer, operation.tag});
  }
  return state_->Issue({.kind = OpKind::kBatch,
                        .transfers = transfers,
                        .stream = StreamOrNull(stream)});
}

absl::StatusOr<ProcessGroup> ProcessGroup::Regroup(
    const RegroupOptions& options) const {
  TANDEM_RETURN_IF_ERROR(Annotate(state_->CheckNotInherited(), "Regroup"));
  absl::StatusOr<ProcessGroup> group = state_->Regroup(options);
  TANDEM_RETURN_IF_ERROR(Annotate(group.status(), "Regroup"));
  return group;
}

absl::Span<const int> ProcessGroup::parent_ranks() const {
  return state_->settings().parent_ranks;
}

int64_t ProcessGroup::epoch() const {
  const std::optional<JobPosition>& job = state_->settings().job;
  return job ? job->record.epoch : 0;
}

int ProcessGroup::initial_size() const {
  const std::optional<JobPosition>& job = state_->settings().job;
  return job ? job->record.initial_size : size();
}

absl::Status ProcessGroup::SetTimeout(absl::Duration timeout) const {
  TANDEM_RETURN_IF_ERROR(state_->CheckNotInherited());
  TANDEM_RETURN_IF_ERROR(CheckTimeout(timeout));
  state_->scheduler().SetTimeout(timeout);
  return absl::OkStatus();
}

uint64_t ProcessGroup::num_collectives() const {
  return state_->scheduler().num_collectives();
}

FlightRecord ProcessGroup::flight_record() const {
  if (absl::Status status = state_->CheckNotInherited(); !status.ok()) {
    return {.self = state_->rendezvous().self(), .failure = std::move(status)};
  }
  return state_->scheduler().flight_record();
}

absl::Status ProcessGroup::CheckPeers() const {
  TANDEM_RETURN_IF_ERROR(state_->CheckNotInherited());
  return state_->scheduler().CheckPeers();
}

void ProcessGroup::Abort(std::string_view reason) const {
  if (!state_->CheckNotInherited().ok()) return;
  state_->scheduler().Abort(
      Blame(Cancelled("%s aborted: %s", state_->rendezvous().self().Describe(),
                      reason),
            {rank()}));
}

absl::Status ProcessGroup::Close() const { return state_->Close(); }

absl::Status ProcessGroup::CloseOrAbort(absl::Duration grace_period) const {
  TANDEM_RETURN_IF_ERROR(state_->CheckNotInherited());
  const Deadline deadline = Deadline::After(grace_period);
  if (!state_->scheduler().Drain(deadline)) {
    Abort("it closed the group with work still pending");
  }
  return state_->Close(deadline);
}

}  // namespace tandem::c10d
