// Settings that hold for the calling thread's operations while an object is in
// scope. Scopes nest, and end in the reverse order of their start.

#ifndef TANDEM_AUTOGRAD_SCOPES_H_
#define TANDEM_AUTOGRAD_SCOPES_H_

#include <utility>

#include "tandem/core/device.h"

namespace tandem::autograd {
namespace internal {

class CheckpointCall;

// The per-thread settings that operations consult. The scopes below set them.
struct Mode {
  bool records = true;             // Whether operations record history.
  bool checks_nan = false;         // Whether a NanCheckScope is active.
  const Stream* stream = nullptr;  // From the innermost StreamScope.

  // The innermost call of a checkpointed function that is running, if any.
  CheckpointCall* checkpoint = nullptr;

  // The call that gives out random keys. It is `checkpoint`, except that it
  // stays set inside a Function, whose operations save nothing but may draw
  // keys.
  CheckpointCall* key_source = nullptr;
};
inline constinit thread_local Mode mode;

// Gives `setting` a new value while in scope, and then restores the old one.
template <typename T>
class [[nodiscard]] Override {
 public:
  Override(T& setting, T value)
      : setting_(setting), outer_(std::exchange(setting, value)) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { setting_ = outer_; }

 private:
  T& setting_;
  const T outer_;
};

}  // namespace internal

// Stops operations from recording history, so that their results are constants.
class [[nodiscard]] NoGradScope {
  internal::Override<bool> records_{internal::mode.records, false};
};

// Makes operations record history where they otherwise would not: inside a
// NoGradScope, a Function or a gradient hook.
class [[nodiscard]] GradScope {
  internal::Override<bool> records_{internal::mode.records, true};
};

// Makes the first operation, or node of a backward pass, that produces a NaN
// fail with OutOfRange. This is slow: the check reads every result, and waits
// for the result's stream to do so.
class [[nodiscard]] NanCheckScope {
  internal::Override<bool> checks_{internal::mode.checks_nan, true};
};

// Runs the operations on the device of `stream` on that stream, and later their
// backward steps too. Without this scope, an operation runs on the stream of
// its first operand's memory.
class [[nodiscard]] StreamScope {
 public:
  explicit StreamScope(Stream stream) : stream_(std::move(stream)) {}

 private:
  const Stream stream_;
  internal::Override<const Stream*> current_{internal::mode.stream, &stream_};
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_SCOPES_H_
