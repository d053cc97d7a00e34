// Starting and joining the library's own threads.

#ifndef TANDEM_CORE_THREADING_THREAD_H_
#define TANDEM_CORE_THREADING_THREAD_H_

#include <string_view>
#include <thread>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace tandem {

// Starts one of the library's threads. `name` shows in debuggers and must be a
// literal of at most 15 characters. The thread blocks asynchronous signals, so
// that those reach the program's own threads. `body` must not throw.
// If the system refuses, the error is ResourceExhausted and names the limit.
absl::StatusOr<std::thread> StartThread(const char* name,
                                        absl::AnyInvocable<void()> body);

// Checks that the stacks of `count` more threads would leave the headroom of
// core/os/limits.h. StartThread does so by itself; this is for the threads that
// another library is about to start.
absl::Status CheckMemoryForThreads(int count, std::string_view purpose);

// Returns whether the calling thread was started by StartThread.
bool OnLibraryThread();

// Waits for `thread` to end. If it is the calling thread, which cannot join
// itself, detaches it instead.
void JoinUnlessSelf(std::thread& thread);

}  // namespace tandem

#endif  // TANDEM_CORE_THREADING_THREAD_H_
