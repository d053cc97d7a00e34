#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_CONTEXT_STATE_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_CONTEXT_STATE_H_

#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tandem/autograd/distributed/wire/protocol.h"
#include "tandem/autograd/graph/leaf.h"

namespace tandem::autograd::distributed {

class Registry;

// Replaces the context as the baggage of a reply whose call was made under
// NoGradScope. The Variables in such a reply are read as constants.
class NoGradBaggage final : public rpc::internal::Baggage {
 public:
  Id id() const override { return UINT64_MAX; }
  const rpc::internal::AgentInterface* agent() const override {
    return nullptr;
  }
};

// What one worker holds for one context: the sends that it has recorded, and
// the gradients of its parameters. It is the RPC baggage of the calls in the
// context.
//
// A context is alive until End, which empties it permanently. The object itself
// lasts as long as any handle or call refers to it.
//
// Thread-safe.
class ContextState final : public rpc::internal::Baggage {
 public:
  // Returns `baggage` as a context, or null if it is null or of another type.
  static std::shared_ptr<ContextState> From(
      const std::shared_ptr<rpc::internal::Baggage>& baggage) {
    return std::dynamic_pointer_cast<ContextState>(baggage);
  }

  ContextState(Id id, std::shared_ptr<Registry> registry)
      : id_(id), registry_(std::move(registry)) {}

  Id id() const override { return id_; }
  const rpc::internal::AgentInterface* agent() const override;
  Registry& registry() const { return *registry_; }

  // Returns OK until End, and afterwards the reason given to it.
  absl::Status status() const;

  // Keeps `edge`, the history of a Variable that is being sent to another
  // worker, and returns the id of this new send.
  absl::StatusOr<Id> AddSend(engine::Edge edge);

  // Returns the history that AddSend stored under `send`.
  absl::StatusOr<engine::Edge> FindSend(Id send) const;

  // Returns the sum in which this context accumulates the gradient of `leaf`,
  // creating it on first use.
  absl::StatusOr<std::shared_ptr<GradientSum>> SumFor(Leaf& leaf);

  // Returns the gradient accumulated for `leaf`, or NotFound.
  absl::StatusOr<Tensor> GradientOf(Leaf& leaf) const;

  // Remembers that the leader has aborted `pass`. Handlers run in any order, so
  // the kAbort may overtake the kMark that starts the pass on this worker.
  void RecordAbort(Id pass, const absl::Status& why);

  // Returns the error that RecordAbort stored for `pass`, or OK.
  absl::Status AbortOf(Id pass) const;

  // Frees the sends, gradients and aborts. From then on status() and the
  // methods for sends and gradients return `why`. The first reason counts.
  void End(const absl::Status& why);

 private:
  struct Sum {
    // Keeps the leaf alive, so that no other leaf can take its address, which
    // is the key in `sums`.
    Ref<Leaf> leaf;
    std::shared_ptr<GradientSum> sum;
  };

  // Everything that End frees.
  struct Contents {
    absl::flat_hash_map<Id, engine::Edge> sends;
    absl::flat_hash_map<const Leaf*, Sum> sums;
    absl::flat_hash_map<Id, absl::Status> aborts;  // By pass.
  };

  const Id id_;
  const std::shared_ptr<Registry> registry_;
  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Contents contents_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_CONTEXT_STATE_H_
