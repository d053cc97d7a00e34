// What the backend needs from the Python interpreter while it blocks. Each
// function may be called with or without the GIL.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_INTERPRETER_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_INTERPRETER_H_

#include <chrono>
#include <cstdint>
#include <functional>

namespace tandem::pytorch {

bool HoldsGil();

// Returns whether this thread holds the GIL, and is inside a call to a Python
// function called `name`.
bool IsInsidePythonFunction(const char* name);

// Runs `function` with the GIL released.
void WithoutGil(const std::function<void()>& function);

// On the main thread, runs Python's handlers for the signals that have arrived,
// and throws what they raise, such as KeyboardInterrupt.
void CheckSignals();

// Calls `wait_for(milliseconds)` without the GIL until it returns true, and
// checks for signals between the calls. Returns false if `timeout` passes
// first. A `timeout` of zero means no limit, as it does in PyTorch.
bool WaitInterruptibly(const std::function<bool(int64_t)>& wait_for,
                       std::chrono::milliseconds timeout = {});

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_INTERPRETER_H_
