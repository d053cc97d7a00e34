// Lets a rank observe and alter the system calls that Tandem makes. The test is
// linked with --wrap for the socket calls, so the calls of shared libraries
// such as Gloo are not affected.

#ifndef TANDEM_TESTS_GROUPS_CREATION_SYSTEM_CALLS_H_
#define TANDEM_TESTS_GROUPS_CREATION_SYSTEM_CALLS_H_

#include <functional>
#include <string_view>

namespace tandem::test {

// Has `hook` called before each step of this process: each store request, and
// each connect, accept, send or transfer of a descriptor. It is given the bytes
// of a send, and otherwise nothing. Neither the hook's own calls nor those of a
// store's server are steps. Call this once, before any group is created.
void SetStepHook(std::function<void(std::string_view sent)> hook);

// Moves this process to the simulated virtual machine `number`. All such
// machines have the same boot id, namespace numbers and loopback interface, but
// a local socket is reachable only within its machine.
void MoveToClonedMachine(int number);

// Caps the backlog of each local socket that this process listens on from now
// on, as net.core.somaxconn would.
void LimitLocalBacklog(int callers);

// Makes pidfd_open fail with `error_number` in the calling thread, and in the
// threads and processes that it starts. Returns false if seccomp is missing.
bool ForbidPidfdOpen(int error_number);

}  // namespace tandem::test

#endif  // TANDEM_TESTS_GROUPS_CREATION_SYSTEM_CALLS_H_
