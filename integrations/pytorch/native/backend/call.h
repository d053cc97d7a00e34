#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_CALL_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_CALL_H_

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>

#include "tandem/integrations/pytorch/native/backend/work.h"

namespace tandem::pytorch {

using TensorList = c10::ArrayRef<at::Tensor>;

// The arguments of one of Tandem's collectives: see tandem_collective.
struct Collective {
  tandem_collective_kind kind = TANDEM_BARRIER;
  TensorList inputs;
  TensorList outputs;
  c10::ArrayRef<int64_t> input_counts;  // Empty, or one for each rank.
  c10::ArrayRef<int64_t> output_counts;
  int64_t root = 0;
  tandem_reduce_op op = TANDEM_SUM;
};

// Issues the operations of one call on the backend, and adds them to its Work.
//
// Thread-compatible.
class Call {
 public:
  // `timeout` is from the call's options, where a negative one means none.
  Call(std::shared_ptr<tandem_group> group, Work& work,
       std::chrono::milliseconds timeout)
      : group_(std::move(group)), work_(work), timeout_(timeout) {}

  int rank() const { return tandem_group_rank(group_.get()); }
  int size() const { return tandem_group_size(group_.get()); }
  Work& work() const { return work_; }

  // Issues `collective`, and returns its future, which the Work owns.
  tandem_future* Issue(const Collective& collective);

  // Issues a send or a receive.
  void Transfer(const at::Tensor& tensor, bool sends, int peer, int tag);

  // Call it if a collective call ends with an exception. If this rank alone has
  // refused the call, the others then get an error. Without it, their call
  // would pair with this rank's next one.
  void Refuse();

 private:
  // Returns a view of `tensor`, which it keeps alive in the Work.
  tandem_tensor Borrow(const at::Tensor& tensor);

  const std::shared_ptr<tandem_group> group_;
  Work& work_;
  const std::chrono::milliseconds timeout_;
  Tensors
      real_views_;  // Of the complex tensors, whose shapes Borrow points to.
  bool refused_by_tandem_ = false;  // If so, Tandem has told the peers itself.
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_CALL_H_
