#ifndef TANDEM_C10D_UCX_UCX_H_
#define TANDEM_C10D_UCX_UCX_H_

#include "tandem/c10d/backend.h"
#include "tandem/c10d/network_options.h"  // IWYU pragma: export

namespace tandem::c10d {

// Returns a factory for the backend that runs TcpBackend's algorithms on UCX,
// for InfiniBand, RoCE and other RDMA fabrics. It loads libucp.so.0 on first
// use.
//
// `options` says where this rank listens for Tandem's own connections, which
// detect failures: see NetworkOptions. UCX's connections follow its UCX_*
// variables.
BackendFactory UcxBackend(NetworkOptions options = {});

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_UCX_UCX_H_
