// Starting and joining the library's own threads.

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

// Returns whether the calling thread was started by StartThread.
bool OnLibraryThread();

// Waits for `thread` to end. If it is the calling thread, which cannot join
// itself, detaches it instead.
void JoinUnlessSelf(std::thread& thread);

// Returns the numbers of the cores on which the calling thread may run. The
// result is never empty.
std::vector<int> UsableCores();

}  // namespace tandem

#endif  // TANDEM_CORE_THREADING_THREAD_H_
