#ifndef TANDEM_C10D_PEER_OP_H_
#define TANDEM_C10D_PEER_OP_H_

#include <utility>

#include "tandem/core/tensor.h"

namespace tandem::c10d {

// One send or receive of ProcessGroup::Batch, like PyTorch's P2POp.
struct PeerOp {
  static PeerOp Send(Tensor tensor, int to, int tag = 0) {
    return {std::move(tensor), /*sends=*/true, to, tag};
  }
  static PeerOp Recv(Tensor tensor, int from, int tag = 0) {
    return {std::move(tensor), /*sends=*/false, from, tag};
  }

  Tensor tensor;
  bool sends;  // True for a send, false for a receive.
  int peer;    // The rank to send to or receive from.
  int tag;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_PEER_OP_H_
