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
          "How many connections it takes.");
ABSL_FLAG(size_t, max_bytes, tandem::c10d::TcpStoreServerOptions().max_bytes,
          "How much its keys and values may take.");

namespace tandem {
namespace {

// Each client takes a descriptor, and the usual limit is 1,024.
void AllowAllDescriptors() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status Main(const CommandLine& /*line*/) {
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stops, nullptr);
  AllowAllDescriptors();

  const std::string host = absl::GetFlag(FLAGS_host);
  TANDEM_ASSIGN_OR_RETURN(
      const auto server,
      c10d::TcpStoreServer::Start(host, absl::GetFlag(FLAGS_port),
                                  {absl::GetFlag(FLAGS_max_connections),
                                   absl::GetFlag(FLAGS_max_bytes)}));
  absl::PrintF("serving a store at %s\n", HostPort(host, server->port()));
  std::fflush(stdout);
  int signal_number = 0;
  sigwait(&stops, &signal_number);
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
