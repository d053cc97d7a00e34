#ifndef TANDEM_CORE_THREADING_THREAD_H_
#define TANDEM_CORE_THREADING_THREAD_H_

#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace tandem {

// Starts one of the library's threads. `name` shows in debuggers and must be a
// literal of at most 15 characters. The thread blocks asynchronous signals, so
// that those reach the program's own threads. `body` must not throw.
absl::StatusOr<std::thread> StartThread(const char* name,
                                        absl::AnyInvocable<void()> body);

// Whether the calling thread came from StartThread.
bool OnLibraryThread();

// Waits for `thread` to end, unless it is the calling thread, which is
// detached.
void JoinUnlessSelf(std::thread& thread);

// The numbers of the cores on which the calling thread may run. Never empty.
std::vector<int> UsableCores();

}  // namespace tandem

#endif  // TANDEM_CORE_THREADING_THREAD_H_
