#include "tandem/integrations/pytorch/native/backend/call.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/tensors.h"

namespace tandem::pytorch {

tandem_future* Call::Issue(const Collective& collective) {
  c10::SmallVector<tandem_tensor, 2> views;
  for (const TensorList list : {collective.inputs, collective.outputs}) {
    for (const at::Tensor& tensor : list) views.push_back(Borrow(tensor));
  }
  const auto or_null = [](c10::ArrayRef<int64_t> counts) {
    return counts.empty() ? nullptr : counts.data();
  };
  const tandem_collective arguments = {
      .struct_size = sizeof arguments,
      .kind = collective.kind,
      .op = collective.op,
      .inputs = views.data(),
      .num_inputs = collective.inputs.size(),
      .outputs = views.data() + collective.inputs.size(),
      .num_outputs = collective.outputs.size(),
      .input_counts = or_null(collective.input_counts),
      .output_counts = or_null(collective.output_counts),
      // For Tandem, zero means that the call has no timeout of its own.
      .timeout =
          timeout_.count() < 0 ? 0 : std::max<int64_t>(timeout_.count(), 1),
      .root = collective.root};
  tandem_future* future = nullptr;
  tandem_error* const error = tandem_issue(group_.get(), &arguments, &future);
  refused_by_tandem_ = error != nullptr;
  Check(error);
  work_.Add(Owned<tandem_future>(future));
  return future;
}

void Call::Transfer(const at::Tensor& tensor, bool sends, int peer, int tag) {
  const tandem_transfer transfer = {Borrow(tensor), sends ? 1 : 0, peer, tag};
  Owned<tandem_future> future;
  const tandem_batch batch = {sizeof batch, &transfer, 1};
  Check(tandem_issue_batch(group_.get(), &batch, Out(future)));
  work_.Add(std::move(future));
}

void Call::Refuse() {
  if (refused_by_tandem_) return;
  const tandem_collective refusal = {sizeof refusal, TANDEM_REFUSED};
  Owned<tandem_future> future;
  tandem_error_free(tandem_issue(group_.get(), &refusal, Out(future)));
}

tandem_tensor Call::Borrow(const at::Tensor& tensor) {
  const tandem_tensor view = ToView(
      tensor.is_complex() ? real_views_.emplace_back(AsReal(tensor)) : tensor);
  work_.Keep(tensor);
  return view;
}

}  // namespace tandem::pytorch
