#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_CONTEXT_STATE_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_CONTEXT_STATE_H_

#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/distributed/wire/protocol.h"
#include "tandem/autograd/graph/leaf.h"

namespace tandem::autograd::distributed {

class Registry;

// Stands in for the context while a reply is read whose call was made under
// NoGradScope.
class NoHistory final : public rpc::Baggage {
 public:
  Id id() const override { return UINT64_MAX; }
  const rpc::internal::Router* router() const override { return nullptr; }
};

// What one worker holds for one context.
//
// Thread-safe.
class ContextState final : public rpc::Baggage {
 public:
  // Null for any other baggage.
  static std::shared_ptr<ContextState> From(
      const std::shared_ptr<rpc::Baggage>& baggage) {
    return std::dynamic_pointer_cast<ContextState>(baggage);
  }

  ContextState(Id id, std::shared_ptr<Registry> registry)
      : id_(id), registry_(std::move(registry)) {}

  Id id() const override { return id_; }
  const rpc::internal::Router* router() const override;
  Registry& registry() const { return *registry_; }
  absl::Status status() const;

  // A send is the history of a value that has left for another worker.
  absl::StatusOr<Id> AddSend(engine::Edge edge);
  absl::StatusOr<engine::Edge> FindSend(Id send) const;

  absl::StatusOr<std::shared_ptr<GradientSum>> SumFor(Leaf& leaf);
  absl::StatusOr<Tensor> GradientOf(Leaf& leaf) const;

  // A pass's abort may overtake the request that begins it here.
  void NoteAbort(Id pass, const absl::Status& why);
  absl::Status AbortOf(Id pass) const;

  // Frees all of that. From now on every call gives `why`.
  void End(const absl::Status& why);

 private:
  struct Sum {
    Ref<Leaf> leaf;  // So that no other takes its address.
    std::shared_ptr<GradientSum> sum;
  };
  struct Contents {
    absl::flat_hash_map<Id, engine::Edge> sends;
    absl::flat_hash_map<const Leaf*, Sum> sums;
    absl::flat_hash_map<Id, absl::Status> aborts;
  };

  const Id id_;
  const std::shared_ptr<Registry> registry_;
  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Contents contents_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_CONTEXT_STATE_H_
