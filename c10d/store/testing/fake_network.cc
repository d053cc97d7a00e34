#include "tandem/c10d/store/testing/fake_network.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <string_view>

namespace tandem::test {
namespace {

std::atomic<int> failing_lookups = 0;

bool ResolvesToLoopback(std::string_view name) {
  return name == "localhost" ||
         (name == "late.test" && failing_lookups.fetch_sub(1) <= 0);
}

// Returns the C library's own definition of the function `name`.
template <typename Function>
Function* Original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

void FailNextLookups(int count) { failing_lookups.store(count); }

}  // namespace tandem::test

// The C library's headers give the parameters reserved names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* name, const char* service,
                           const addrinfo* hints, addrinfo** found) {
  addrinfo numeric_only = *hints;
  numeric_only.ai_flags |= AI_NUMERICHOST;
  if ((hints->ai_flags & AI_NUMERICHOST) == 0 &&
      tandem::test::ResolvesToLoopback(name)) {
    name = "127.0.0.1";
  }
  return tandem::test::Original<decltype(getaddrinfo)>("getaddrinfo")(
      name, service, &numeric_only, found);
}

extern "C" int bind(int socket, const sockaddr* address,
                    socklen_t length) noexcept {
  if (address->sa_family == AF_INET &&
      reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr ==
          inet_addr(tandem::test::kForeignAddress)) {
    errno = EADDRNOTAVAIL;
    return -1;
  }
  return tandem::test::Original<int(int, const sockaddr*, socklen_t)>("bind")(
      socket, address, length);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
