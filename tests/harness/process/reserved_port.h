#ifndef TANDEM_TESTS_HARNESS_PROCESS_RESERVED_PORT_H_
#define TANDEM_TESTS_HARNESS_PROCESS_RESERVED_PORT_H_

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "tandem/core/os/fd.h"

namespace tandem::test {

// Reserves a free loopback port, so that the kernel does not pick it for anyone
// else while this object lives. The socket is bound with SO_REUSEADDR but does
// not listen, so a store can still be hosted on the port. The constructor
// throws if it fails, which fails the test.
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

  // Starts listening, so that the port is taken, as if by another program that
  // accepts connections and never answers.
  void Listen() const { listen(socket_.get(), SOMAXCONN); }

 private:
  Fd socket_;
  int number_ = 0;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_HARNESS_PROCESS_RESERVED_PORT_H_
