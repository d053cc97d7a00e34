// What the workers of distributed autograd say to each other.

#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_WIRE_PROTOCOL_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_WIRE_PROTOCOL_H_

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/c10d/rpc/client.h"

namespace tandem::autograd::distributed {

namespace rpc = c10d::rpc;

// Contexts, passes and sends have ids that hold their maker's rank.
using Id = uint64_t;
using Ids = std::vector<Id>;

inline constexpr int kSerialBits = 44;
inline Id MakeId(int rank, uint64_t serial) {
  return static_cast<Id>(rank) << kSerialBits | serial;
}
inline int MakerOf(Id id) { return static_cast<int>(id >> kSerialBits); }

// To a context's owner: (context). The caller has memory for it.
inline constexpr std::string_view kJoin = "autograd/join";
// From the owner: (context).
inline constexpr std::string_view kRelease = "autograd/release";
// From a pass's maker: (context, pass, sends) -> the sends that those lead to.
inline constexpr std::string_view kMark = "autograd/mark";
// From the same: (pass, keep_graph, check_nan). It returns when the part ends.
inline constexpr std::string_view kRun = "autograd/backward";
// From the same: (context, pass, encoded error).
inline constexpr std::string_view kAbort = "autograd/abort";
// To a send's maker: (pass, send, its gradient or none).
inline constexpr std::string_view kGradient = "autograd/gradient";
inline constexpr std::string_view kPing = "autograd/ping";

// These messages name their context, and are not in it: that would bring it
// back to a worker that has freed it.
template <typename R = void, typename... Args>
Future<R> Ask(const rpc::Client& client, rpc::CallOptions options, int to,
              std::string_view function, const Args&... arguments) {
  const rpc::BaggageScope outside(nullptr);
  options.is_urgent = true;
  return client.CallWith<R>(options, to, function, arguments...);
}

template <typename... Args>
absl::Status Tell(const rpc::Client& client, int to, std::string_view function,
                  const Args&... arguments) {
  const rpc::BaggageScope outside(nullptr);
  return client.NotifyWith({.is_urgent = true}, to, function, arguments...);
}

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_WIRE_PROTOCOL_H_
