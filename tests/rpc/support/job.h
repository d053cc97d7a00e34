// Starts an RPC job for a test. The test's own process is worker 0, and each
// other worker is a child process that serves until the job shuts down.

#ifndef TANDEM_TESTS_RPC_SUPPORT_JOB_H_
#define TANDEM_TESTS_RPC_SUPPORT_JOB_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tandem/autograd/distributed/context.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {

namespace rpc = c10d::rpc;
namespace distributed = autograd::distributed;

// The options of every worker: see AgentOptions and RuntimeOptions.
struct JobOptions {
  int size = 2;
  int threads = 16;
  bool always_use_tcp = false;
  size_t max_message_bytes = size_t{64} << 20;
  absl::Duration lease = kPatience;
  size_t max_backlog_bytes = size_t{64} << 20;
  int max_handler_threads = 4096;
};

// One worker of a job: a started agent with a distributed autograd runtime.
class Worker {
 public:
  // Registers a test's functions. It runs on every worker, before the agent
  // starts.
  using SetUp = void (*)(Worker&);

  // Blocks until connected to the other workers, through the store of
  // `latches`. Aborts on any error.
  Worker(int rank, const JobOptions& options, const Latches& latches,
         SetUp set_up);

  rpc::Agent& agent() const { return *agent_; }
  const distributed::Runtime& runtime() const { return runtime_; }
  const Latches& latches() const { return latches_; }

  // Registers `handler` with the agent, and aborts if that fails.
  template <typename F>
  void Register(const char* name, F handler,
                const rpc::HandlerOptions& options = {}) {
    Require(agent_->Register(name, std::move(handler), options));
  }

  // Aborts the process unless `status` is OK.
  static void Require(const absl::Status& status);

 private:
  const Latches latches_;
  const std::unique_ptr<rpc::Agent> agent_;
  const distributed::Runtime runtime_;
};

// Runs a child process's worker until the job shuts down. The child whose
// index is i is worker i + 1.
template <Worker::SetUp kSetUp>
absl::Status Serve(const Rank& rank, JobOptions options) {
  const Worker worker(rank.index() + 1, options, rank, kSetUp);
  return worker.agent().Shutdown();
}

// A running job, as seen from worker 0. The destructor calls Shutdown unless
// the test has.
class Job {
 public:
  Job(absl::Status (*serve)(const Rank&, JobOptions), Worker::SetUp set_up,
      const JobOptions& options);
  ~Job();

  // Gives access to worker 0's agent, as in job->Call(...).
  rpc::Agent* operator->() const { return &own_.agent(); }
  const Worker& own() const { return own_; }
  const distributed::Runtime& runtime() const { return own_.runtime(); }

  // Open, Await and IsOpen act on latches: named one-way signals that all
  // workers share.
  void Open(const std::string& latch) const { others_.Open(latch); }
  absl::Status Await(const std::string& latch) const {
    return others_.Await(latch);
  }
  bool IsOpen(const std::string& latch) const {
    return others_.store()->Check({"latch/" + latch}).value();
  }

  // Kills the process of `worker`, and expects its death from then on.
  void Kill(int worker) {
    ExpectDeath(worker);
    others_.Kill(worker - 1);
  }

  // Makes CountContexts and Shutdown treat `worker` as dead. At most one may
  // be.
  void ExpectDeath(int worker) { dead_ = worker; }

  // Stop suspends the process of `worker`, and Resume continues it.
  void Stop(int worker) { others_.Stop(worker - 1); }
  void Resume(int worker) { others_.Resume(worker - 1); }

  // Returns the total number of autograd contexts on the living workers, after
  // giving each some time to free its own.
  int CountContexts() const;

  // Shuts down, and expects every living worker's Agent::Shutdown to succeed
  // or, if a worker died, to report that death.
  void Shutdown();

 private:
  Ranks<absl::Status> others_;
  Worker own_;
  std::optional<int> dead_;
  bool has_shut_down_ = false;
};

// Starts a job in which `kSetUp` registers the functions of every worker.
template <Worker::SetUp kSetUp>
Job StartJob(const JobOptions& options = {}) {
  return Job(Serve<kSetUp>, kSetUp, options);
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_RPC_SUPPORT_JOB_H_
