#include "tests/groups/creation/system_calls.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace tandem::test {
namespace {

using StepHook = std::function<void(std::string_view)>;

// Never freed, since the library's threads may outlive main.
std::atomic<const StepHook*> step_hook = nullptr;
std::atomic<int> cloned_machine = 0;
std::atomic<int> local_backlog = SOMAXCONN;

void BeforeStep(std::string_view sent = {}) {
  thread_local bool is_in_hook = false;
  const StepHook* hook = step_hook.load();
  if (hook == nullptr || is_in_hook) return;
  std::array<char, 16> thread_name = {};
  prctl(PR_GET_NAME, thread_name.data());
  if (std::string_view(thread_name.data()) == "tandem-store") return;
  is_in_hook = true;
  (*hook)(sent);
  is_in_hook = false;
}

// Calls `bind_or_connect`, with the machine's number after a local name.
int OnThisMachine(int (*bind_or_connect)(int, const sockaddr*, socklen_t),
                  int fd, const sockaddr* address, socklen_t length) {
  if (address->sa_family != AF_UNIX) {
    return bind_or_connect(fd, address, length);
  }
  sockaddr_un local = {};
  std::memcpy(&local, address, length);
  local.sun_path[length - offsetof(sockaddr_un, sun_path)] =
      static_cast<char>('A' + cloned_machine.load());
  return bind_or_connect(fd, reinterpret_cast<sockaddr*>(&local), length + 1);
}

}  // namespace

void SetStepHook(StepHook hook) {
  step_hook.store(new StepHook(std::move(hook)));
}

void MoveToClonedMachine(int number) { cloned_machine.store(number); }

void LimitLocalBacklog(int callers) { local_backlog.store(callers); }

bool ForbidPidfdOpen(int error_number) {
  std::array<sock_filter, 4> filter = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_pidfd_open, 0, 1),
      BPF_STMT(BPF_RET | BPF_K,
               SECCOMP_RET_ERRNO | static_cast<uint32_t>(error_number)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program = {filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
extern "C" {

decltype(accept4) __real_accept4;
decltype(bind) __real_bind;
decltype(connect) __real_connect;
decltype(listen) __real_listen;
decltype(recvmsg) __real_recvmsg;
decltype(send) __real_send;
decltype(sendmsg) __real_sendmsg;

int __wrap_accept4(int fd, sockaddr* address, socklen_t* length, int flags) {
  BeforeStep();
  return __real_accept4(fd, address, length, flags);
}

int __wrap_bind(int fd, const sockaddr* address, socklen_t length) {
  return OnThisMachine(__real_bind, fd, address, length);
}

int __wrap_connect(int fd, const sockaddr* address, socklen_t length) {
  BeforeStep();
  return OnThisMachine(__real_connect, fd, address, length);
}

int __wrap_listen(int fd, int backlog) {
  int family = 0;
  socklen_t length = sizeof(family);
  getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &length);
  return __real_listen(fd, family == AF_UNIX
                               ? std::min(backlog, local_backlog.load())
                               : backlog);
}

ssize_t __wrap_recvmsg(int fd, msghdr* message, int flags) {
  BeforeStep();
  return __real_recvmsg(fd, message, flags);
}

ssize_t __wrap_send(int fd, const void* bytes, size_t size, int flags) {
  BeforeStep({static_cast<const char*>(bytes), size});
  return __real_send(fd, bytes, size, flags);
}

ssize_t __wrap_sendmsg(int fd, const msghdr* message, int flags) {
  BeforeStep();
  return __real_sendmsg(fd, message, flags);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace tandem::test
