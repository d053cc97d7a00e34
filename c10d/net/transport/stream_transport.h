#ifndef TANDEM_C10D_NET_TRANSPORT_STREAM_TRANSPORT_H_
#define TANDEM_C10D_NET_TRANSPORT_STREAM_TRANSPORT_H_

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/c10d/net/failure/failure_detector.h"
#include "tandem/c10d/net/transport/byte_stream.h"
#include "tandem/c10d/net/transport/transport.h"

namespace tandem::c10d::net {

// Makes the ByteStream of a new connection to `peer`.
using StreamFactory =
    std::function<std::unique_ptr<ByteStream>(int peer, Fd socket)>;

// Returns the Transport that has a ByteStream for each peer and channel in use,
// over the connections of `detector`, which must outlive it.
//
// It blocks until it has connected to `neighbours` for collectives, or until
// `deadline`. The first send opens any other connection.
absl::StatusOr<std::unique_ptr<Transport>> ConnectStreamTransport(
    FailureDetector& detector, absl::Span<const int> neighbours,
    Deadline deadline, StreamFactory make_stream);

}  // namespace tandem::c10d::net

#endif  // TANDEM_C10D_NET_TRANSPORT_STREAM_TRANSPORT_H_
