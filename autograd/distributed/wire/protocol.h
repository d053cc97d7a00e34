// The ids and the control messages of distributed autograd. Registry serves the
// messages. registry.h describes those about contexts, and pass/backward.cc
// those about passes.
//
//   owner   the worker that created a context
//   leader  the worker that called Backward, and so created the pass
//   send    the history of a Variable that was sent to another worker, which
//           the sender keeps in the context so that a pass can go on from it

#ifndef TANDEM_AUTOGRAD_DISTRIBUTED_WIRE_PROTOCOL_H_
#define TANDEM_AUTOGRAD_DISTRIBUTED_WIRE_PROTOCOL_H_

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/c10d/rpc/client.h"

namespace tandem::autograd::distributed {

namespace rpc = c10d::rpc;

// Identifies a context, a pass or a send throughout the job. The high bits are
// the rank that created it, and the low kSerialBits a serial number on that
// rank.
using Id = uint64_t;
using Ids = std::vector<Id>;

inline constexpr int kSerialBits = 44;
inline Id MakeId(int rank, uint64_t serial) {
  return static_cast<Id>(rank) << kSerialBits | serial;
}

// Returns the rank that created `id`: a context's owner, a pass's leader or a
// send's sender.
inline int CreatorRank(Id id) { return static_cast<int>(id >> kSerialBits); }

// To the owner: (context). The caller holds state for the context, and must be
// told when it is released.
inline constexpr std::string_view kJoin = "autograd/join";

// From the owner: (context). Frees the context on the callee.
inline constexpr std::string_view kRelease = "autograd/release";

// From the leader: (context, pass, sends). Makes the callee's `sends` roots of
// the pass, and returns the further sends that their histories reach.
inline constexpr std::string_view kMark = "autograd/mark";

// From the leader: (pass, keep_graph, check_nan). Runs the callee's worker
// pass, and returns when that has ended.
inline constexpr std::string_view kRun = "autograd/backward";

// From the leader: (context, pass, encoded error). Fails the callee's worker
// pass.
inline constexpr std::string_view kAbort = "autograd/abort";

// From the leader, after its timeout: (pass). Returns whether the callee is
// holding up the pass: see WorkerPass::HoldsUpPass.
inline constexpr std::string_view kHoldsUp = "autograd/holds up";

// To a send's sender: (pass, send, the gradient or nullopt).
inline constexpr std::string_view kGradient = "autograd/gradient";

// From a Watchdog: (). The reply renews the callee's lease.
inline constexpr std::string_view kPing = "autograd/ping";

// Calls one of the functions above on rank `to`. The call is urgent, so it
// does not wait for a full backlog. It is made outside any context, since a
// call in a context would recreate that context on a worker that has freed it.
template <typename R = void, typename... Args>
Future<R> ControlCall(const rpc::Client& client, rpc::CallOptions options,
                      int to, std::string_view function,
                      const Args&... arguments) {
  const rpc::internal::BaggageScope outside(nullptr);
  options.is_urgent = true;
  return client.CallWith<R>(options, to, function, arguments...);
}

// Sends a control message as ControlCall does, but asks for no reply.
template <typename... Args>
absl::Status ControlNotify(const rpc::Client& client, int to,
                           std::string_view function,
                           const Args&... arguments) {
  const rpc::internal::BaggageScope outside(nullptr);
  return client.NotifyWith({.is_urgent = true}, to, function, arguments...);
}

}  // namespace tandem::autograd::distributed

#endif  // TANDEM_AUTOGRAD_DISTRIBUTED_WIRE_PROTOCOL_H_
