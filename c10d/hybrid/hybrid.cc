#include "tandem/c10d/hybrid/hybrid.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "c10d/hybrid/topology/hosts.h"
#include "tandem/c10d/gloo/backend/network.h"
#include "tandem/core/kernels/cpu/partial_sums.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Returns whether `operation` is an average whose sum might overflow, judging
// by this rank's tensor.
bool AverageMayOverflow(const Operation& operation) {
  const Signature& signature = operation.signature;
  return signature.op() == ReduceOp::kAverage &&
         kernels::SumMayOverflow(signature.dtype(), operation.tensor(),
                                 operation.ranks);
}

// The hybrid backend: a shm backend over the ranks of this host, and a Gloo
// backend over all ranks of the group.
//
// A large allreduce or broadcast runs hierarchically, in the phases of Phase.
// Only one rank of each host, its delegate, sends the tensor over the network.
// The delegate is the host's lowest rank, except that a broadcast's root is the
// delegate of its own host. All other operations go straight to Gloo.
//
// Between the phases, an average is held as a sum in the tensor. Each rank
// therefore says in the agreement whether its values could make that sum
// overflow. If any does, Gloo runs the average, with no partial sums.
//
// Every collective starts with an agreement among all ranks over Gloo, so that
// ranks which issue different collectives never wait for each other on
// different backends. Both backends notify the shm backend's event count.
//
// The group makes one call at a time: see Backend.
class Hybrid final : public Backend {
 public:
  Hybrid(hybrid::Hosts hosts, std::unique_ptr<Backend> shm,
         std::unique_ptr<gloo::Network> network)
      : hosts_(std::move(hosts)),
        shm_(std::move(shm)),
        network_(std::move(network)) {}

  std::string_view name() const override { return "hybrid"; }
  Allocator allocator() const override { return shm_->allocator(); }
  EventCount& doorbell() override { return shm_->doorbell(); }

  void Begin(Operation& operation) override {
    if (!IsHierarchical(operation)) return network_->Begin(operation);
    phase_ = Phase::kAgree;
    network_->BeginAgreement(operation, AverageMayOverflow);
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (!IsHierarchical(operation)) return network_->Advance(operation);
    TANDEM_ASSIGN_OR_RETURN(
        const Progress progress,
        CurrentBackend().Advance(phase_ == Phase::kAgree ? operation
                                                         : phase_operation_));
    if (progress != Progress::kDone) return progress;
    if (phase_ >= Phase::kLocalBroadcast) {
      phase_ = Phase::kAgree;
      return progress;
    }
    BeginNextPhase(operation);
    return Progress::kMoved;
  }

  bool AreTransfersQuiet() override { return network_->AreTransfersQuiet(); }

  bool ReportFinishedTo(std::vector<const Operation*>& finished) override {
    return network_->ReportFinishedTo(finished);
  }

  bool HasLeft(int rank) const override { return network_->HasLeft(rank); }

  // A rank that has ended may have finished the operation. Only the backend of
  // the current phase can tell, so only that one may report the departure.
  absl::Status CheckPeers() override {
    TANDEM_RETURN_IF_ERROR(phase_ == Phase::kAgree
                               ? network_->CheckPeers()
                               : network_->CheckAwaitedPeers());
    absl::Status local = shm_->CheckPeers();
    return &CurrentBackend() == shm_.get() || !absl::IsUnavailable(local)
               ? local
               : absl::OkStatus();
  }

  absl::Status BlameStragglers(const Operation& operation) override {
    return network_->BlameStragglers(operation);
  }

  void Fail(const absl::Status& cause) override {
    shm_->Fail(cause);
    network_->Fail(cause);
  }

  void Close() override {
    shm_->Close();
    network_->Close();
  }

 private:
  // The phases of a hierarchical collective, in order.
  enum class Phase {
    // All ranks compare their signatures, over Gloo.
    kAgree,
    // Allreduce only: each host reduces its own ranks' tensors, over shm.
    kLocalReduce,
    // Delegates only: they run the collective among themselves, over Gloo.
    kBetweenHosts,
    // Each delegate broadcasts the result to its host's ranks, over shm.
    kLocalBroadcast,
    // In place of the last three, for an average whose sum might overflow: all
    // ranks run the collective over Gloo.
    kAmongAllRanks,
  };

  // Returns whether `operation` runs in phases. A small tensor does not, since
  // it travels with the agreement. Nor does an average of float16, which has
  // too little range for the partial sums of even ordinary values.
  static bool IsHierarchical(const Operation& operation) {
    const Signature& signature = operation.signature;
    return (signature.kind == OpKind::kAllReduce ||
            signature.kind == OpKind::kBroadcast) &&
           operation.tensor().size() > gloo::Collectives::kMaxSmallBytes &&
           (signature.op() != ReduceOp::kAverage ||
            signature.dtype() != DType::kFloat16);
  }

  // Returns the backend that runs the current phase.
  Backend& CurrentBackend() const {
    return phase_ == Phase::kLocalReduce || phase_ == Phase::kLocalBroadcast
               ? *shm_
               : *network_;
  }

  // Starts the next phase in which this rank takes part, once the current one
  // is done.
  void BeginNextPhase(const Operation& operation) {
    if (phase_ == Phase::kAgree && network_->any_flag_set()) {
      phase_ = Phase::kAmongAllRanks;
      phase_operation_ = operation;
      std::vector<int> ranks(operation.ranks);
      std::iota(ranks.begin(), ranks.end(), 0);
      return network_->BeginAmong(phase_operation_, std::move(ranks));
    }
    const Signature& signature = operation.signature;
    const bool reduces = Reduces(signature.kind);
    std::vector<int> delegates = hosts_.leaders;
    delegates[hosts_.host_of[signature.root]] = signature.root;
    const int delegate = delegates[hosts_.host_of[operation.rank]];

    if (phase_ == Phase::kAgree && reduces) {
      phase_ = Phase::kLocalReduce;
      SetPhaseOperation(operation, signature.kind, hosts_.local_ranks,
                        hosts_.local_ranks[0]);
      return shm_->Begin(phase_operation_);
    }
    if (phase_ != Phase::kBetweenHosts && delegate == operation.rank) {
      phase_ = Phase::kBetweenHosts;
      SetPhaseOperation(operation, signature.kind, delegates, signature.root);
      return network_->BeginAmong(phase_operation_, std::move(delegates));
    }
    if (phase_ == Phase::kBetweenHosts &&
        signature.op() == ReduceOp::kAverage) {
      kernels::DivideSums(signature.dtype(), operation.tensor(),
                          operation.ranks);
    }
    phase_ = Phase::kLocalBroadcast;
    SetPhaseOperation(operation, OpKind::kBroadcast, hosts_.local_ranks,
                      delegate);
    shm_->Begin(phase_operation_);
  }

  // Sets phase_operation_ to a collective of `kind` on the tensor of
  // `operation`, among only `ranks`. `ranks` and `root` are ranks of the whole
  // group, and are renumbered by their position in `ranks`. An average becomes
  // a sum.
  void SetPhaseOperation(const Operation& operation, OpKind kind,
                         const std::vector<int>& ranks, int root) {
    const auto index_of = [&](int rank) {
      return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
    };
    phase_operation_.rank = index_of(operation.rank);
    phase_operation_.ranks = static_cast<int>(ranks.size());
    phase_operation_.signature = operation.signature;
    phase_operation_.signature.kind = kind;
    phase_operation_.signature.root = index_of(root);
    if (phase_operation_.signature.op() == ReduceOp::kAverage) {
      phase_operation_.signature.op_code = static_cast<uint8_t>(ReduceOp::kSum);
    }
    const Bytes tensor = operation.tensor();
    phase_operation_.input =
        Reduces(kind) || operation.rank == root ? tensor : Bytes();
    phase_operation_.output =
        Reduces(kind) || operation.rank != root ? tensor : Bytes();
  }

  const hybrid::Hosts hosts_;
  const std::unique_ptr<Backend> shm_;
  // The collective of the current phase, in all phases after kAgree.
  Operation phase_operation_;
  Phase phase_ = Phase::kAgree;  // Also between hierarchical collectives.
  // Declared last, and so destroyed first: its threads use phase_operation_ and
  // the event count of shm_.
  const std::unique_ptr<gloo::Network> network_;
};

}  // namespace

BackendFactory HybridBackend(NetworkOptions network, ShmOptions shm) {
  return [network = std::move(network), shm](BackendContext& context)
             -> absl::StatusOr<std::unique_ptr<Backend>> {
    TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                            context.members());
    hybrid::Hosts hosts(members, context.rank());
    // Besides Gloo's, shm keeps a socket for each local peer, and its pool.
    TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
        gloo::Network::DescriptorsFor(members.size()) +
            hosts.local_ranks.size(),
        absl::StrFormat("a hybrid group of %d ranks", members.size())));
    hybrid::HostContext host_context(context, members, hosts);
    TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<Backend> shm_backend,
                            ShmBackend(shm)(host_context));
    TANDEM_ASSIGN_OR_RETURN(
        std::unique_ptr<gloo::Network> network_backend,
        gloo::Network::Connect(context, network, &shm_backend->doorbell()));
    return std::make_unique<Hybrid>(std::move(hosts), std::move(shm_backend),
                                    std::move(network_backend));
  };
}

}  // namespace tandem::c10d
