// A job of agents, in which the test itself is worker 0.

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

struct JobOptions {
  int size = 2;
  int threads = 16;
  bool always_use_tcp = false;
  size_t max_message_bytes = size_t{64} << 20;
  absl::Duration lease = kPatience;
};

// One process's share of a job.
class Worker {
 public:
  // It registers the worker's functions.
  using SetUp = void (*)(Worker&);

  Worker(int rank, const JobOptions& options, const Latches& latches,
         SetUp set_up);

  rpc::Agent& agent() const { return *agent_; }
  const distributed::Runtime& runtime() const { return runtime_; }
  const Latches& latches() const { return latches_; }

  template <typename F>
  void Register(const char* name, F handler) {
    Require(agent_->Register(name, std::move(handler)));
  }

  // Ends the process unless `status` is OK.
  static void Require(const absl::Status& status);

 private:
  const Latches latches_;
  const std::unique_ptr<rpc::Agent> agent_;
  const distributed::Runtime runtime_;
};

// The body of another worker.
template <Worker::SetUp kSetUp>
absl::Status Serve(const Rank& rank, JobOptions options) {
  const Worker worker(rank.index() + 1, options, rank, kSetUp);
  return worker.agent().Shutdown();
}

// At its end it shuts down, and expects of every worker that it did so in order
// but for the loss of one that was killed.
class Job {
 public:
  Job(absl::Status (*serve)(const Rank&, JobOptions), Worker::SetUp set_up,
      const JobOptions& options);
  ~Job();

  rpc::Agent* operator->() const { return &own_.agent(); }
  const Worker& own() const { return own_; }
  const distributed::Runtime& runtime() const { return own_.runtime(); }

  void Open(const std::string& latch) const { others_.Open(latch); }
  absl::Status Await(const std::string& latch) const {
    return others_.Await(latch);
  }
  bool IsOpen(const std::string& latch) const {
    return others_.store()->Check({"latch/" + latch}).value();
  }

  void Kill(int worker) {
    ExpectDeath(worker);
    others_.Kill(worker - 1);
  }
  void ExpectDeath(int worker) { dead_ = worker; }
  void Stop(int worker) { others_.Stop(worker - 1); }
  void Resume(int worker) { others_.Resume(worker - 1); }

  // Of the living workers, each of which is given time to free them.
  int CountContexts() const;

  void Shutdown();

 private:
  Ranks<absl::Status> others_;
  Worker own_;
  std::optional<int> dead_;
  bool has_shut_down_ = false;
};

template <Worker::SetUp kSetUp>
Job StartJob(const JobOptions& options = {}) {
  return Job(Serve<kSetUp>, kSetUp, options);
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_RPC_SUPPORT_JOB_H_
