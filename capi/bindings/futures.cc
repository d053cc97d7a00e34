// The functions of the C ABI for futures.

#include <memory>

#include "tandem/capi/bindings/boundary.h"
#include "tandem/core/async/user_code.h"

namespace tandem::capi {
extern "C" {

tandem_error* tandem_future_wait(tandem_future* future) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{future, "future"}}));
    return future->future.Wait();
  });
}

int tandem_future_wait_for(tandem_future* future, tandem_milliseconds timeout) {
  // NULL counts as final, so that tandem_future_wait is called and reports it.
  bool is_final = future == nullptr;
  CatchExceptions([&] {
    is_final = is_final ||
               (timeout == 0 ? future->future.IsReady()
                             : future->future.WaitFor(ToDuration(timeout)));
    return absl::OkStatus();
  }).IgnoreError();
  return is_final ? 1 : 0;
}

tandem_error* tandem_future_on_ready(
    tandem_future* future,
    void (*callback)(void* context, const tandem_error* error), void* context) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{future, "future"}}));
    if (callback == nullptr) return NullArgument("callback");
    const auto call = [callback, context](const absl::Status& status) {
      const std::unique_ptr<tandem_error, void (*)(tandem_error*)> error(
          ToError(status), tandem_error_free);
      callback(context, error.get());
    };
    if (future->future.IsReady()) {
      call(future->future.Wait());
      return absl::OkStatus();
    }
    future->future.OnReady(call);
    // If the future has just become final and this thread is inside another
    // callback, the new one is queued behind that. The caller may now wait for
    // it by means that the library cannot see.
    internal::RunQueuedUserCode();
    return absl::OkStatus();
  });
}

tandem_error* tandem_future_wait_on(tandem_future* future,
                                    const tandem_stream* stream) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{future, "future"}}));
    future->future.WaitOn(stream != nullptr ? stream->stream : Stream());
    return absl::OkStatus();
  });
}

int tandem_future_sender(tandem_future* future) {
  const bool has_received = future != nullptr && future->sender != nullptr &&
                            tandem_future_wait_for(future, 0) != 0 &&
                            !future->future.HasFailed();
  return has_received ? *future->sender : -1;
}

void tandem_future_release(tandem_future* future) { delete future; }

}  // extern "C"
}  // namespace tandem::capi
