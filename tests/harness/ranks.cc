// Implements ranks.h. The parent runs its own executable again for each rank,
// and passes the call to make in an environment variable. The rank writes its
// encoded result to a memory file, which the parent reads after the rank exits.

#include "tandem/tests/harness/ranks.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "absl/strings/escaping.h"
#include "gtest/gtest.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/core/os/process.h"
#include "tandem/core/status.h"
#include "tandem/tests/harness/process/failure_log.h"
#include "tandem/tests/harness/process/reserved_port.h"

namespace tandem::test {
namespace {

// The environment variable that holds a rank's Call, in Base64. Its presence
// tells a process that it is a rank.
constexpr char kCallVariable[] = "TANDEM_TEST_CALL";
constexpr char kLoopback[] = "127.0.0.1";
// The descriptor to which a rank writes its result.
constexpr int kResultFd = 3;

// What a rank is told to do: the offsets of the trampoline and of the rank
// function from LoadAddress, the encoded arguments, and the port of the store
// that holds the latches.
using Call = std::tuple<uintptr_t, uintptr_t, std::string, int>;

// Returns the address at which the executable is loaded. Each process loads it
// at a different address, so function pointers travel as offsets from this one.
uintptr_t LoadAddress() {
  uintptr_t address = 0;
  const auto take_first = [](dl_phdr_info* object, size_t /*size*/, void* out) {
    *static_cast<uintptr_t*>(out) = object->dlpi_addr;
    return 1;
  };
  dl_iterate_phdr(take_first, &address);
  return address;
}

// Creates an anonymous memory file for a rank's output or result. Unlike a pipe
// it never fills up, so the parent need not read it while the rank runs.
absl::StatusOr<Fd> NewCaptureFile() {
  return Fd::FromCall(memfd_create("tandem-test", MFD_CLOEXEC), "memfd_create");
}

}  // namespace

void Latches::Open(const std::string& name) const {
  const absl::Status status = store_->Set("latch/" + name, "");
  if (!status.ok()) ADD_FAILURE() << status;
}

absl::Status Latches::Await(const std::string& name) const {
  return store_->Wait({"latch/" + name}, kPatience);
}

absl::StatusOr<c10d::ProcessGroup> Rank::Join(c10d::InitOptions options) const {
  options.timeout = std::min(options.timeout, kPatience);
  return c10d::InitProcessGroup(options);
}

struct RankProcesses::State {
  struct Child {
    Process process;
    Fd output;  // Its standard output and standard error.
    Fd result;  // Its kResultFd.
  };

  // The parent's store, which holds the latches.
  std::unique_ptr<c10d::TcpStoreServer> server;
  // Where rank 0 hosts the job's store, with RanksOptions::rank_zero_hosts.
  std::optional<ReservedPort> rank_zeros_port;
  std::vector<Child> children;
};

RankProcesses::RankProcesses(const RanksOptions& options, Trampoline trampoline,
                             AnyFunction function, const std::string& arguments)
    : size_(options.size), state_(std::make_unique<State>()) {
  // Each value() throws if its step failed, which fails the test.
  state_->server = c10d::TcpStoreServer::Start(kLoopback).value();
  const int port = state_->server->port();
  store_ = c10d::TcpStore::Connect(kLoopback, port).value();
  c10d::StoreAddress address = {kLoopback, port, /*hosted_by_launcher=*/true};
  if (options.rank_zero_hosts) {
    address = {kLoopback, state_->rank_zeros_port.emplace().number(), false};
  }

  std::string call;
  internal::Codec<Call>::Encode(
      {reinterpret_cast<uintptr_t>(trampoline) - LoadAddress(),
       reinterpret_cast<uintptr_t>(function) - LoadAddress(), arguments, port},
      call);
  for (int rank = 0; rank < size_; ++rank) {
    Fd output = NewCaptureFile().value();
    Fd result = NewCaptureFile().value();
    Process::Options spawn = {{ThisProgram().value()},
                              options.environment,
                              {output.get(), output.get(), result.get()}};
    spawn.environment.merge(c10d::EnvironmentFor({rank, size_}, address));
    spawn.environment[kCallVariable] = absl::Base64Escape(call);
    state_->children.push_back(
        {Process::Spawn(spawn).value(), std::move(output), std::move(result)});
  }
}

RankProcesses::~RankProcesses() {
  for (int rank = 0; rank < size_; ++rank) {
    Kill(rank);
    ShowIfTestFails(
        absl::StrFormat("output of rank %d", rank),
        ReadWholeFile(state_->children[rank].output.get()).value_or(""));
  }
}

pid_t RankProcesses::pid(int rank) const {
  return state_->children.at(rank).process.pid();
}

void RankProcesses::Kill(int rank) {
  Process& process = state_->children.at(rank).process;
  process.Signal(SIGKILL);
  process.Wait(Deadline::Never());
}

void RankProcesses::Stop(int rank) { state_->children.at(rank).process.Stop(); }

void RankProcesses::Resume(int rank) {
  state_->children.at(rank).process.Signal(SIGCONT);
}

absl::StatusOr<std::string> RankProcesses::AwaitResult(int rank) {
  State::Child& child = state_->children.at(rank);
  // Outlast the rank's own timeouts, whose errors say more than this one.
  const std::optional<ExitStatus> exit =
      child.process.Wait(Deadline::After(kPatience + absl::Seconds(10)));
  if (!exit) Kill(rank);
  TANDEM_ASSIGN_OR_RETURN(std::string result,
                          ReadWholeFile(child.result.get()));
  if (exit && exit->ok() && !result.empty()) return result;
  return absl::InternalError(absl::StrFormat(
      "rank %d %s", rank, exit ? exit->Describe() : "did not end in time"));
}

void internal::RunIfRank() {
  using AnyFunction = RankProcesses::AnyFunction;
  using Trampoline = RankProcesses::Trampoline;
  const char* encoded = std::getenv(kCallVariable);
  if (encoded == nullptr) return;
  // Do not buffer output, since a rank may be killed at any moment.
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  const auto run = [&] {
    std::string call;
    absl::Base64Unescape(encoded, &call);
    std::string_view rest = call;
    const auto [trampoline, function, arguments, port] =
        Codec<Call>::Decode(rest);
    const c10d::Placement placement = c10d::PlacementFromEnvironment().value();
    const Rank rank(placement.rank, placement.size,
                    c10d::TcpStore::Connect(kLoopback, port).value());
    // NOLINTBEGIN(performance-no-int-to-ptr)
    return reinterpret_cast<Trampoline>(LoadAddress() + trampoline)(
        reinterpret_cast<AnyFunction>(LoadAddress() + function), rank,
        arguments);
    // NOLINTEND(performance-no-int-to-ptr)
  };
  const bool written = WriteAll(kResultFd, run()).ok();
  // A rank runs outside any test, so GoogleTest records a failed expectation in
  // its ad hoc result. Report that to the parent through the exit code.
  std::exit(
      written &&
              !::testing::UnitTest::GetInstance()->ad_hoc_test_result().Failed()
          ? 0
          : 1);
}

}  // namespace tandem::test
