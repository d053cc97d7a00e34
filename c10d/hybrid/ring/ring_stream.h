#ifndef TANDEM_C10D_HYBRID_RING_RING_STREAM_H_
#define TANDEM_C10D_HYBRID_RING_RING_STREAM_H_

#include <cstddef>
#include <memory>

#include "tandem/c10d/net/transport/byte_stream.h"
#include "tandem/core/os/fd.h"

namespace tandem::c10d::hybrid {

// Returns a stream to a rank on the same host, whose bytes go through a ring in
// shared memory in each direction. While both ranks poll, it makes no system
// call.
//
// `socket` is a local socket to that rank. It carries the rings' descriptors,
// wakes a side that sleeps, and shows when the peer has gone. Both sides must
// give the same `ring_bytes`, a power of two.
std::unique_ptr<net::ByteStream> NewRingStream(Fd socket, size_t ring_bytes);

}  // namespace tandem::c10d::hybrid

#endif  // TANDEM_C10D_HYBRID_RING_RING_STREAM_H_
