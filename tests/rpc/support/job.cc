#include "tests/rpc/support/job.h"

#include <cstdlib>
#include <iostream>

namespace tandem::test {
namespace {

// Returns the value of `result`, or aborts the process.
template <typename T>
T Required(absl::StatusOr<T> result) {
  Worker::Require(result.status());
  return *std::move(result);
}

}  // namespace

void Worker::Require(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::abort();
}

Worker::Worker(int rank, const JobOptions& options, const Latches& latches,
               SetUp set_up)
    : latches_(latches),
      agent_(Required(rpc::Agent::Create(
          {.rank = rank,
           .size = options.size,
           .store = latches.store(),
           .timeout = kPatience,
           .creation_timeout = kPatience,
           .threads = options.threads,
           .max_message_bytes = options.max_message_bytes,
           .always_use_tcp = options.always_use_tcp,
           .max_backlog_bytes = options.max_backlog_bytes,
           .max_handler_threads = options.max_handler_threads}))),
      runtime_(
          Required(distributed::Runtime::Create(*agent_, {options.lease}))) {
  Register("count contexts", [runtime = runtime_] {
    runtime.AwaitNoContexts(kPatience / 4);
    return runtime.num_contexts();
  });
  set_up(*this);
  agent_->Start();
}

Job::Job(absl::Status (*serve)(const Rank&, JobOptions), Worker::SetUp set_up,
         const JobOptions& options)
    : others_(options.size - 1, serve, options),
      own_(0, options, others_, set_up) {}

Job::~Job() {
  if (!has_shut_down_) Shutdown();
}

int Job::CountContexts() const {
  int total = 0;
  for (int worker = 0; worker < own_.agent().size(); ++worker) {
    if (worker != dead_) {
      total +=
          Required(own_.agent().Call<int>(worker, "count contexts").Wait());
    }
  }
  return total;
}

void Job::Shutdown() {
  has_shut_down_ = true;
  for (int worker = 0; worker < own_.agent().size(); ++worker) {
    if (worker == dead_) continue;
    const absl::Status outcome = worker == 0 ? own_.agent().Shutdown(kPatience)
                                             : others_.outcome(worker - 1);
    if (dead_) {
      EXPECT_THAT(outcome,
                  FailsWith(absl::StatusCode::kUnavailable,
                            absl::StrFormat("worker%d.* died", *dead_)));
    } else {
      EXPECT_OK(outcome) << "on worker " << worker;
    }
  }
}

}  // namespace tandem::test
