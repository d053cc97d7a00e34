// Measures the limit of TCP on one host, which tools/compare prints as "limit".
// Two threads send each other the given number of bytes at the same time, over
// loopback sockets that they poll without sleeping. It prints the median
// microseconds for one such exchange.

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

namespace {

// Repeatedly sends and receives `bytes` on `socket`, while another thread does
// the same at the other end. Returns the median time of an exchange.
double MedianExchangeMicroseconds(int socket, size_t bytes) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  std::vector<char> out(bytes);
  std::vector<char> in(bytes);
  std::vector<double> times(
      std::clamp<size_t>((size_t{256} << 20) / bytes, 16, 5000));
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    for (size_t sent = 0, received = 0; sent < bytes || received < bytes;) {
      if (sent < bytes) {
        sent += std::max<ssize_t>(
            send(socket, &out[sent], bytes - sent, MSG_DONTWAIT), 0);
      }
      if (received < bytes) {
        received += std::max<ssize_t>(
            recv(socket, &in[received], bytes - received, MSG_DONTWAIT), 0);
      }
    }
    time = std::chrono::duration<double, std::micro>(
               std::chrono::steady_clock::now() - start)
               .count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  const size_t bytes = argc == 2 ? std::strtoull(argv[1], nullptr, 10) : 0;
  if (bytes == 0) {
    std::cerr << "Usage: loopback BYTES\n";
    return 1;
  }
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int client = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {.sin_family = AF_INET,
                         .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  if (listener < 0 || client < 0 || bind(listener, generic, length) != 0 ||
      listen(listener, 1) != 0 ||
      getsockname(listener, generic, &length) != 0 ||
      connect(client, generic, length) != 0) {
    std::cerr << "loopback: cannot connect\n";
    return 1;
  }
  const std::jthread other(MedianExchangeMicroseconds,
                           accept(listener, nullptr, nullptr), bytes);
  std::cout << MedianExchangeMicroseconds(client, bytes) << '\n';
}
