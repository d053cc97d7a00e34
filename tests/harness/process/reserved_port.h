#ifndef TANDEM_TESTS_HARNESS_PROCESS_RESERVED_PORT_H_
#define TANDEM_TESTS_HARNESS_PROCESS_RESERVED_PORT_H_

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "tandem/core/os/fd.h"

namespace tandem::test {

// A loopback port, chosen by the kernel, that it gives to no one else while
// this lives. Nothing listens on it, and a store can still be hosted there.
class ReservedPort {
 public:
  ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    sockaddr_in address = {.sin_family = AF_INET,
                           .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof(address);
    if (setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) !=
            0 ||
        bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), length) !=
            0 ||
        getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address),
                    &length) != 0) {
      throw std::system_error(errno, std::generic_category(),
                              "cannot reserve a port");
    }
    number_ = ntohs(address.sin_port);
  }

  int number() const { return number_; }

  // Takes the port, as a program would that accepts connections and says
  // nothing.
  void Listen() const { listen(socket_.get(), SOMAXCONN); }

 private:
  Fd socket_;
  int number_ = 0;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_PROCESS_RESERVED_PORT_H_
