// The store_server program: serves a TCP store until SIGINT or SIGTERM. With
// the store in its own process, the failure of a rank does not take the store
// with it.

#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <string>

#include "absl/flags/flag.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/program.h"
#include "tandem/core/status.h"

ABSL_FLAG(std::string, host, "127.0.0.1",
          "The address to listen on. Whoever can reach it can read and write "
          "every key.");
ABSL_FLAG(int, port, 29500, "The port. With 0 the kernel chooses.");
ABSL_FLAG(int, max_connections,
          tandem::c10d::TcpStoreServerOptions().max_connections,
          "How many connections the server accepts.");
ABSL_FLAG(size_t, max_bytes, tandem::c10d::TcpStoreServerOptions().max_bytes,
          "How many bytes the store's keys and values may take. Requests "
          "and replies in transit may take as many again.");
ABSL_FLAG(std::string, journal, "",
          "A file in which every write is logged. A server that is restarted "
          "with the same file and address continues the store, even after "
          "kill -9.");
ABSL_FLAG(bool, sync_journal, false,
          "Whether to wait for the journal to reach the disk before each "
          "reply, so that the store also survives a loss of power.");

namespace tandem {
namespace {

// Raises the limit on open descriptors as far as allowed. Each client takes
// one, and the usual limit is only 1,024.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Makes malloc return large blocks to the system when they are freed. By
// default it learns to keep those of up to 32 MiB, which --max_bytes cannot
// count.
void ReturnLargeBlocksToTheSystem() {
  mallopt(M_MMAP_THRESHOLD, 128 << 10);
  mallopt(M_TRIM_THRESHOLD, 1 << 20);
}

absl::Status Main(const CommandLine& /*line*/) {
  // Block the signals before the server starts its thread, which inherits the
  // mask, so that only the sigwait below receives them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  RaiseDescriptorLimit();
  ReturnLargeBlocksToTheSystem();

  const std::string host = absl::GetFlag(FLAGS_host);
  TANDEM_ASSIGN_OR_RETURN(
      const auto server,
      c10d::TcpStoreServer::Start(
          host, absl::GetFlag(FLAGS_port),
          {.max_connections = absl::GetFlag(FLAGS_max_connections),
           .max_bytes = absl::GetFlag(FLAGS_max_bytes),
           .journal = absl::GetFlag(FLAGS_journal),
           .sync_journal = absl::GetFlag(FLAGS_sync_journal)}));
  absl::PrintF("serving a store at %s\n", HostPort(host, server->port()));
  std::fflush(stdout);
  int signal_number = 0;
  sigwait(&stop_signals, &signal_number);
  return absl::OkStatus();
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  return tandem::RunProgram(
      argc, argv,
      {.usage =
           "Serves a TCP store until SIGINT or SIGTERM. Ranks that are to meet "
           "there need\n"
           "MASTER_ADDR, MASTER_PORT and TORCHELASTIC_USE_AGENT_STORE=True."},
      tandem::Main);
}
