// Distributed autograd: a backward pass that follows RPCs across processes.
// Each worker creates a Runtime. The worker that trains opens a ScopedContext,
// makes its calls in it, and calls Backward on it.
// docs/guides/distributed-autograd.md is the guide.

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

// Settings for Context::Backward.
struct PassOptions {
  // Whether every worker keeps its graph, so that the pass can be run again.
  bool keep_graph = false;

  // How long to wait for the other workers' shares of the pass. The error
  // blames the workers that hold it up. A worker that stops answering
  // altogether is noticed sooner, after RuntimeOptions::lease.
  absl::Duration timeout = absl::Minutes(10);
};

// A distributed autograd context. It records the Variables that calls carry
// between workers, and holds the gradients of the backward passes that go back
// along those calls.
//
// A call is in the context that its thread has entered. So is the call's
// handler, and so are the calls that the handler makes.
//
// A copyable, thread-safe handle. It does not keep the context from ending: the
// ScopedContext decides that.
class Context {
 public:
  // Returns the context that the calling thread is in, or FailedPrecondition.
  static absl::StatusOr<Context> Current();

  // Returns the context's id, which is the same on every worker and unique in
  // the job.
  uint64_t id() const;

  // Returns OK while the context is alive on this worker, and afterwards why it
  // ended.
  absl::Status status() const;

  // A guard that keeps a thread in a context for as long as the guard lives.
  using Scope = c10d::rpc::internal::BaggageScope;

  // Puts the calling thread in this context while the result lives. Threads
  // other than the context's creator need this, as do the callbacks of a
  // Future.
  Scope Enter() const;

  // Runs a backward pass, as autograd::Backward does, through every worker that
  // the loss depends on, and blocks until it ends. The gradients accumulate in
  // this context, not in Variable::grad(). The first error on any worker stops
  // the pass on all, and names that worker.
  absl::Status Backward(const Variable& loss,
                        const PassOptions& options = {}) const;
  absl::Status Backward(absl::Span<const Output> outputs,
                        const PassOptions& options = {}) const;

  // Returns the gradient of a parameter on this worker, summed over the
  // context's passes, or NotFound if it has none.
  absl::StatusOr<Tensor> grad(const Variable& parameter) const;

 protected:
  explicit Context(std::shared_ptr<ContextState> state)
      : state_(std::move(state)) {}

  std::shared_ptr<ContextState> state_;
};

// Settings for Runtime::Create.
struct RuntimeOptions {
  // How long another worker may fail to answer pings. After that, this worker
  // frees the silent worker's contexts and fails the passes that need it. A
  // worker that is merely busy still answers. At least 1 ms.
  absl::Duration lease = absl::Seconds(30);
};

// Distributed autograd on one worker. It serves the other workers' passes
// through an agent, until that agent shuts down.
//
// A copyable, thread-safe handle.
class Runtime {
 public:
  // Attaches distributed autograd to `agent`. Each worker that takes part must
  // call this once, before it starts the agent.
  static absl::StatusOr<Runtime> Create(c10d::rpc::Agent& agent,
                                        const RuntimeOptions& options = {});

  // Returns the number of live contexts on this worker, whichever worker owns
  // them.
  size_t num_contexts() const;

  // Blocks until this worker has no live context, and returns false if
  // `timeout` passes first. Other workers free a context shortly after its
  // owner does.
  bool AwaitNoContexts(absl::Duration timeout) const;

  // Returns a client of the agent that this runtime is attached to.
  const c10d::rpc::Client& client() const;

 private:
  friend class ScopedContext;

  explicit Runtime(std::shared_ptr<Registry> registry)
      : registry_(std::move(registry)) {}

  std::shared_ptr<Registry> registry_;
};

// Creates a context that this worker owns, and puts the calling thread in it.
// The destructor frees the context on every worker and cancels its passes. It
// must run on the thread that ran the constructor.
class [[nodiscard]] ScopedContext : public Context {
 public:
  // If the agent has not been started or has shut down, status() is an error.
  explicit ScopedContext(const Runtime& runtime);
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext();

 private:
  const std::shared_ptr<Registry> registry_;
  const Scope entered_;
};

}  // namespace tandem::autograd::distributed

namespace tandem::c10d::rpc {

// Lets calls carry Variables, which arrive on the CPU. A Variable that is sent
// in a context keeps its history. One that is sent outside a context is good
// for inference, but a pass that reaches it fails, unless it was a constant.
template <>
struct Codec<autograd::Variable> : internal::BuiltInCodec<> {
  static std::string Name() { return "variable"; }
  static void Write(Writer& out, const autograd::Variable& variable);
  static void Read(Reader& in, autograd::Variable& variable);
};

}  // namespace tandem::c10d::rpc

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_CONTEXT_H_
