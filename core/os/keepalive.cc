#include "tandem/core/os/keepalive.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "tandem/core/status.h"

namespace tandem {

namespace {

constexpr int kDefaultSeconds = 10;

absl::StatusOr<int> ReadSilentSeconds() {
  const char* const value = std::getenv("TANDEM_HOST_TIMEOUT");
  if (value == nullptr || absl::StripAsciiWhitespace(value).empty()) {
    return kDefaultSeconds;
  }
  int seconds = 0;
  if (!absl::SimpleAtoi(value, &seconds) || seconds < 2 || seconds > 3600) {
    return InvalidArgument(
        "TANDEM_HOST_TIMEOUT must be a whole number of seconds from 2 to 3600, "
        "not \"%s\"",
        value);
  }
  return seconds;
}

}  // namespace

int SilentSeconds() { return ReadSilentSeconds().value_or(kDefaultSeconds); }

absl::Status CheckSilentSeconds() { return ReadSilentSeconds().status(); }

void EnableKeepalive(const Fd& socket) {
  // The probes take the last three fifths of the time, so that a few may be
  // lost.
  const int seconds = SilentSeconds();
  const int interval = std::max(seconds / 10, 1);
  const int probes = seconds * 3 / 5 / interval;
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, seconds - probes * interval);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set(IPPROTO_TCP, TCP_KEEPCNT, probes);
}

bool IsUnacknowledged(const Fd& socket) {
  tcp_info info = {};
  socklen_t length = sizeof(info);
  return getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length) == 0 &&
         (info.tcpi_retransmits > 1 || info.tcpi_probes > 1) &&
         std::cmp_greater_equal(info.tcpi_last_ack_recv,
                                SilentSeconds() * 1000);
}

bool IsHangUp(int error_number) {
  return error_number == 0 || error_number == ECONNRESET ||
         error_number == EPIPE;
}

}  // namespace tandem
