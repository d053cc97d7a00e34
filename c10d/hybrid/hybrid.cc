#include "tandem/c10d/hybrid/hybrid.h"

#include <algorithm>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "c10d/hybrid/topology/hosts.h"
#include "tandem/c10d/gloo/backend/network.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// Turns a sum into an average, as ReduceOp defines it.
void Divide(DType dtype, Bytes bytes, int ranks) {
  VisitDType(dtype, [&]<typename T>(std::type_identity<T>) {
    for (T& sum : absl::Span<T>(reinterpret_cast<T*>(bytes.data()),
                                bytes.size() / sizeof(T))) {
      if constexpr (std::is_class_v<T>) {
        sum = T::FromFloat(sum.ToFloat() / static_cast<float>(ranks));
      } else {
        using Wide = std::common_type_t<T, int>;
        sum = static_cast<T>(sum / static_cast<Wide>(ranks));
      }
    }
  });
}

// All ranks agree over Gloo first, whatever the collective, so that ranks which
// differ never wait for each other on different backends.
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
    if (!IsLayered(operation)) return network_->Begin(operation);
    phase_ = Phase::kAgree;
    network_->BeginAgreement(operation);
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (!IsLayered(operation)) return network_->Advance(operation);
    TANDEM_ASSIGN_OR_RETURN(
        const Progress progress,
        Current().Advance(phase_ == Phase::kAgree ? operation : part_));
    if (progress != Progress::kDone || phase_ == Phase::kSpread) {
      return progress;
    }
    BeginNextPhase(operation);
    return Progress::kMoved;
  }

  bool AreTransfersQuiet() override { return network_->AreTransfersQuiet(); }

  bool HasLeft(int rank) const override { return network_->HasLeft(rank); }

  absl::Status CheckPeers() override {
    TANDEM_RETURN_IF_ERROR(network_->CheckPeers());
    return shm_->CheckPeers();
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
  enum class Phase {
    kAgree,
    kCollect,  // Each host reduces its own ranks' tensors.
    kCross,    // One delegate of each host works with the others.
    kSpread,   // It gives the result to its host.
  };

  // Anything smaller is done when the ranks have agreed. An average is kept as
  // a sum between the phases, for which float16 has too little range.
  static bool IsLayered(const Operation& operation) {
    const Signature& signature = operation.signature;
    return (signature.kind == OpKind::kAllReduce ||
            signature.kind == OpKind::kBroadcast) &&
           operation.tensor().size() > gloo::Collectives::kMaxSmallBytes &&
           (signature.op() != ReduceOp::kAverage ||
            signature.dtype() != DType::kFloat16);
  }

  Backend& Current() const {
    return phase_ == Phase::kAgree || phase_ == Phase::kCross ? *network_
                                                              : *shm_;
  }

  void BeginNextPhase(const Operation& operation) {
    const Signature& signature = operation.signature;
    const bool reduces = Reduces(signature.kind);
    std::vector<int> delegates = hosts_.leaders;
    delegates[hosts_.host_of[signature.root]] = signature.root;
    const int delegate = delegates[hosts_.host_of[operation.rank]];

    if (phase_ == Phase::kAgree && reduces) {
      phase_ = Phase::kCollect;
      SetPart(operation, signature.kind, hosts_.neighbours,
              hosts_.neighbours[0]);
      return shm_->Begin(part_);
    }
    if (phase_ != Phase::kCross && delegate == operation.rank) {
      phase_ = Phase::kCross;
      SetPart(operation, signature.kind, delegates, signature.root);
      return network_->BeginAmong(part_, std::move(delegates));
    }
    if (phase_ == Phase::kCross && signature.op() == ReduceOp::kAverage) {
      Divide(signature.dtype(), operation.tensor(), operation.ranks);
    }
    phase_ = Phase::kSpread;
    SetPart(operation, OpKind::kBroadcast, hosts_.neighbours, delegate);
    shm_->Begin(part_);
  }

  // Describes a collective on the operation's tensor among some of its ranks.
  void SetPart(const Operation& operation, OpKind kind,
               const std::vector<int>& ranks, int root) {
    const auto index_of = [&](int rank) {
      return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
    };
    part_.rank = index_of(operation.rank);
    part_.ranks = static_cast<int>(ranks.size());
    part_.signature = operation.signature;
    part_.signature.kind = kind;
    part_.signature.root = index_of(root);
    if (part_.signature.op() == ReduceOp::kAverage) {
      part_.signature.op_code = static_cast<uint8_t>(ReduceOp::kSum);
    }
    const Bytes tensor = operation.tensor();
    part_.input = Reduces(kind) || operation.rank == root ? tensor : Bytes();
    part_.output = Reduces(kind) || operation.rank != root ? tensor : Bytes();
  }

  const hybrid::Hosts hosts_;
  const std::unique_ptr<Backend> shm_;
  Operation part_;  // What the current phase does, after the first.
  Phase phase_ = Phase::kAgree;
  const std::unique_ptr<gloo::Network> network_;  // Its threads use the above.
};

}  // namespace

BackendFactory HybridBackend(NetworkOptions network, ShmOptions shm) {
  return
      [network = std::move(network), shm](
          BackendContext& context) -> absl::StatusOr<std::unique_ptr<Backend>> {
        TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                                context.members());
        hybrid::Hosts hosts(members, context.rank());
        hybrid::HostContext host(context, members, hosts);
        TANDEM_ASSIGN_OR_RETURN(std::unique_ptr<Backend> inside,
                                ShmBackend(shm)(host));
        TANDEM_ASSIGN_OR_RETURN(
            std::unique_ptr<gloo::Network> between,
            gloo::Network::Connect(context, network, &inside->doorbell()));
        return std::make_unique<Hybrid>(std::move(hosts), std::move(inside),
                                        std::move(between));
      };
}

}  // namespace tandem::c10d
