// Exchanges tensors with other libraries through DLPack, without copying.

#ifndef TANDEM_CORE_DLPACK_H_
#define TANDEM_CORE_DLPACK_H_

#include "absl/status/statusor.h"
#include "dlpack/dlpack.h"
#include "tandem/core/device.h"
#include "tandem/core/tensor.h"

namespace tandem {

// Exports `tensor`. The result keeps the elements alive until its deleter is
// called, which the receiver must do once, from any thread.
//
// `consumer` is the stream on which the receiver will use the elements. It is
// ordered after the work queued on the tensor's own stream, and recorded as a
// use of the storage. The CPU's stream has no queue, so with that consumer this
// call blocks instead. A read-only tensor is refused, since DLManagedTensor has
// no way to mark one.
absl::StatusOr<DLManagedTensor*> ToDlpack(const Tensor& tensor,
                                          const Stream& consumer = {});

// Imports `managed` and takes ownership of it. Its deleter is called once the
// last view has dropped and the streams that used it have passed that point.
// After an error the caller still owns `managed`.
//
// The elements must be ready for work on `stream`, which must be on their
// device.
absl::StatusOr<Tensor> FromDlpack(DLManagedTensor* managed,
                                  const Stream& stream = {});

}  // namespace tandem

#endif  // TANDEM_CORE_DLPACK_H_
