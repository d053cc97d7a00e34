// Runs the cases of c10d/store/benchmark/store_benchmark.cc on libtorch's
// TCPStore, for `tools/compare store`. USE_LIBUV=0 in the environment chooses
// libtorch's older server.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "tandem/c10d/store/benchmark/method.h"

namespace {

// Returns the options for a server on a free loopback port. The socket is
// opened here because libtorch would listen on every address.
c10d::TCPStoreOptions ServerOnLoopback() {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {.sin_family = AF_INET,
                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  if (bind(listener, generic, length) != 0 ||
      listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, generic, &length) != 0) {
    throw std::runtime_error("cannot listen on loopback");
  }
  const char* const use_libuv = std::getenv("USE_LIBUV");
  return {.port = ntohs(address.sin_port),
          .isServer = true,
          .masterListenFd = listener,
          .useLibUV = use_libuv == nullptr || *use_libuv != '0'};
}

// Adapts libtorch's server and clients to the interface that the benchmarks
// expect.
struct Libtorch {
  struct Client {
    void Set(const std::string& key, const std::string& value) const {
      store->set(key, {value.begin(), value.end()});
    }
    std::string Get(const std::string& key) const {
      const std::vector<uint8_t> value = store->get(key);
      return {value.begin(), value.end()};
    }
    void Barrier(const std::string& key, int64_t size) const {
      store->barrier(key, size, store->getTimeout());
    }

    std::unique_ptr<c10d::TCPStore> store;
  };

  Client Connect() const {
    return {std::make_unique<c10d::TCPStore>(
        "127.0.0.1", c10d::TCPStoreOptions{.port = server.getPort()})};
  }

  c10d::TCPStore server{"127.0.0.1", ServerOnLoopback()};
};

[[maybe_unused]] const bool registered =
    tandem::c10d::RegisterStoreCases<Libtorch>();

}  // namespace

BENCHMARK_MAIN();
