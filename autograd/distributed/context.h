// One backward pass across processes. docs/distributed-autograd.md is the
// manual.

#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "tandem/autograd/backward.h"  // IWYU pragma: export
#include "tandem/c10d/rpc/agent.h"     // IWYU pragma: export

namespace tandem::autograd::distributed {

class ContextState;
class Registry;

struct PassOptions {
  // Whether the graph can be run again, on every worker.
  bool keep_graph = false;

  // For the other workers' parts. One that stops answering is noticed sooner,
  // after the lease.
  absl::Duration timeout = absl::Minutes(10);
};

// Records the Variables that calls carry between workers, and keeps the
// gradients of the passes that go back along them.
//
// A thread's calls are in the context that it has entered. So are their
// handlers, and the calls that those make.
//
// A copyable, thread-safe handle, which does not keep the context from ending.
class Context {
 public:
  // The calling thread's.
  static absl::StatusOr<Context> Current();

  // Unique among the job's agents.
  uint64_t id() const;

  // Why it has ended on this worker, if it has.
  absl::Status status() const;

  // Puts the calling thread in it, while the result lives. Other threads and a
  // Future's callbacks need this.
  using Scope = c10d::rpc::BaggageScope;
  Scope Enter() const;

  // As autograd::Backward, through every worker that the loss depends on. The
  // gradients go to this context, and not to grad(). The first error on any
  // worker stops them all, and names that worker.
  absl::Status Backward(const Variable& loss,
                        const PassOptions& options = {}) const;
  absl::Status Backward(absl::Span<const Output> outputs,
                        const PassOptions& options = {}) const;

  // The gradient of a parameter on this worker, summed over the context's
  // passes. NotFound if it has none.
  absl::StatusOr<Tensor> grad(const Variable& parameter) const;

 protected:
  explicit Context(std::shared_ptr<ContextState> state)
      : state_(std::move(state)) {}

  std::shared_ptr<ContextState> state_;
};

struct RuntimeOptions {
  // How long a worker may fail to answer before this one frees that one's
  // contexts, and ends the passes that need it. A busy worker still answers.
  absl::Duration lease = absl::Seconds(30);
};

// An agent's share of distributed autograd. It serves until that shuts down.
//
// A copyable, thread-safe handle.
class Runtime {
 public:
  // Each worker that takes part calls it once, before it starts `agent`.
  static absl::StatusOr<Runtime> Create(c10d::rpc::Agent& agent,
                                        const RuntimeOptions& options = {});

  // How many this worker has memory for, whoever owns them.
  size_t num_contexts() const;

  // Other workers free a context shortly after its owner has. Returns whether
  // this one has none left within `timeout`.
  bool AwaitNoContexts(absl::Duration timeout) const;

  const c10d::rpc::Client& client() const;

 private:
  friend class ScopedContext;

  explicit Runtime(std::shared_ptr<Registry> registry)
      : registry_(std::move(registry)) {}

  std::shared_ptr<Registry> registry_;
};

// A new context, which this worker owns and the calling thread is in. At the
// end of the scope it is freed on every worker, and its passes are cancelled.
// It must end on the thread that made it.
class [[nodiscard]] ScopedContext : public Context {
 public:
  // It has an error for its status unless the agent is serving.
  explicit ScopedContext(const Runtime& runtime);
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext();

 private:
  const std::shared_ptr<Registry> registry_;
  const c10d::rpc::BaggageScope entered_;
};

}  // namespace tandem::autograd::distributed

namespace tandem::c10d::rpc {

// A Variable arrives on the CPU. In a context it keeps its history. Outside one
// it is good for inference, and a pass that reaches it fails unless it was a
// constant.
template <>
struct Codec<autograd::Variable> : internal::MadeOf<> {
  static std::string Name() { return "variable"; }
  static void Write(Writer& out, const autograd::Variable& variable);
  static void Read(Reader& in, autograd::Variable& variable);
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_H_
