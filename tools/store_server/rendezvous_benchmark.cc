// Measures how the rendezvous scales. Thousands of ranks, as threads, create
// and close one group through a store server in another process. Both the time
// and the server's memory should grow linearly with the number of ranks.

#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <fstream>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "benchmark/benchmark.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/core/os/process.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// A backend that connects to nothing and supports no operation. A real one
// connects every pair of ranks, and that cost is not the store's.
class IdleBackend final : public Backend {
 public:
  std::string_view name() const override { return "idle"; }
  EventCount& doorbell() override { return event_count_; }
  void Begin(Operation& /*operation*/) override {}
  absl::StatusOr<Progress> Advance(Operation& /*operation*/) override {
    return absl::UnimplementedError("it only meets");
  }
  absl::Status CheckPeers() override { return absl::OkStatus(); }
  absl::Status BlameStragglers(const Operation& /*operation*/) override {
    return absl::DeadlineExceededError("");
  }
  void Fail(const absl::Status& /*cause*/) override {}
  void Close() override {}

 private:
  EventCount event_count_;
};

// Runs //tools/store_server as a child process, on a port that the kernel
// chooses.
class ServerProcess {
 public:
  ServerProcess() {
    std::array<int, 2> pipe_fds = {};
    if (pipe(pipe_fds.data()) != 0) return;
    const Fd output(pipe_fds[0]);
    process_ = std::make_unique<Process>(
        Process::Spawn({{"tools/store_server/store_server", "--port=0"},
                        {},
                        {Fd(pipe_fds[1]).get()}})
            .value());
    // The server prints "serving a store at HOST:PORT" once it is listening.
    std::string line(100, '\0');
    if (read(output.get(), line.data(), line.size()) > 0) {
      port_ = std::stoi(line.substr(line.find(':') + 1));
    }
  }

  int port() const { return port_; }

  // Returns the server's peak resident memory so far.
  double PeakBytes() const {
    std::ifstream status(absl::StrFormat("/proc/%d/status", process_->pid()));
    double kibibytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kibibytes;
    }
    return kibibytes * 1024;
  }

 private:
  std::unique_ptr<Process> process_;
  int port_ = 0;
};

// Plays one rank: connects to the store at `port`, creates a group of `size`
// ranks, and closes it.
absl::Status CreateAndCloseGroup(int port, int rank, int size) {
  TANDEM_ASSIGN_OR_RETURN(
      const auto store,
      TcpStore::Connect("127.0.0.1", port,
                        {.handshake_timeout = absl::Minutes(1)}));
  TANDEM_ASSIGN_OR_RETURN(
      const ProcessGroup group,
      ProcessGroup::Create({.timeout = absl::Minutes(2),
                            .rank = rank,
                            .size = size,
                            .store = store,
                            .backend =
                                [](BackendContext&) {
                                  return std::make_unique<IdleBackend>();
                                }}));
  return group.Close();
}

// Times the rendezvous of state.range(0) ranks, and reports the time and the
// server's memory for each rank.
void Rendezvous(benchmark::State& state) {
  // Every rank needs a descriptor, so raise the limit as far as allowed.
  rlimit descriptors = {};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  const auto size = static_cast<int>(state.range(0));
  const ServerProcess server;
  const double bytes_at_rest = server.PeakBytes();
  std::vector<absl::Status> outcomes(size);
  for ([[maybe_unused]] auto iteration : state) {
    std::vector<std::jthread> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank] = std::jthread([&, rank] {
        outcomes[rank] = CreateAndCloseGroup(server.port(), rank, size);
      });
    }
  }
  for (const absl::Status& outcome : outcomes) {
    if (!outcome.ok()) return state.SkipWithError(outcome.ToString().c_str());
  }
  state.counters["time_per_rank"] = {
      static_cast<double>(size), benchmark::Counter::kIsIterationInvariantRate |
                                     benchmark::Counter::kInvert};
  state.counters["server_bytes_per_rank"] =
      (server.PeakBytes() - bytes_at_rest) / size;
}
BENCHMARK(Rendezvous)
    ->Arg(1000)
    ->Arg(3000)
    ->Arg(10000)
    ->Iterations(1)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tandem::c10d
