// Settings that hold for the calling thread's operations while an object is in
// scope. Scopes nest, and end in the reverse order of their start.

#ifndef TANDEM_AUTOGRAD_SCOPES_H_
#define TANDEM_AUTOGRAD_SCOPES_H_

#include <utility>

#include "tandem/core/device.h"

namespace tandem::autograd {
namespace internal {

class Keeper;

struct Mode {
  bool records = true;
  bool checks_nan = false;
  const Stream* stream = nullptr;
  Keeper* keeper = nullptr;  // Of the Checkpoint that is running.
};
inline constinit thread_local Mode mode;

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

// Operations record no history, so their results are constants.
class [[nodiscard]] NoGradScope {
  internal::Override<bool> records_{internal::mode.records, false};
};

// They record it again, as they do not inside a Function or a hook.
class [[nodiscard]] GradScope {
  internal::Override<bool> records_{internal::mode.records, true};
};

// The first operation, or node of a backward pass, that makes a NaN fails with
// OutOfRange. It reads every result, and waits for its stream to do so.
class [[nodiscard]] NanCheckScope {
  internal::Override<bool> checks_{internal::mode.checks_nan, true};
};

// Operations on that stream's device go on it, and later so do their backward
// steps. Otherwise each goes on the stream of its first operand's memory.
class [[nodiscard]] StreamScope {
 public:
  explicit StreamScope(Stream stream) : stream_(std::move(stream)) {}

 private:
  const Stream stream_;
  internal::Override<const Stream*> current_{internal::mode.stream, &stream_};
};

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_SCOPES_H_
