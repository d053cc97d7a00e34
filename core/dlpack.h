// Exchanges tensors with other libraries through DLPack, without copying.

#ifndef TANDEM_CORE_DLPACK_H_
#define TANDEM_CORE_DLPACK_H_

#include "absl/status/statusor.h"
#include "dlpack/dlpack.h"
#include "tandem/core/device.h"
#include "tandem/core/tensor.h"

namespace tandem {

// Lends `tensor` until the result's deleter is called, which the receiver must
// do once, from any thread.
//
// `consumer` is the stream on which the receiver will use it. That is ordered
// after the work queued on the tensor's own stream, and recorded as a use. The
// CPU's stream has no queue, so with it this call waits. A read-only tensor is
// refused, since DLManagedTensor cannot say that it is.
absl::StatusOr<DLManagedTensor*> ToDlpack(const Tensor& tensor,
                                          const Stream& consumer = {});

// Takes over `managed`, whose deleter is called once the last view has dropped
// and its streams have passed. After an error the caller still owns it.
//
// The elements must be ready for work on `stream`, which must be on their
// device.
absl::StatusOr<Tensor> FromDlpack(DLManagedTensor* managed,
                                  const Stream& stream = {});

}  // namespace tandem

#endif  // TANDEM_CORE_DLPACK_H_
