#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_BACKEND_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_BACKEND_H_

#include <c10/util/FunctionRef.h>
#include <torch/version.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/call.h"
#include "tandem/integrations/pytorch/native/backend/group.h"

namespace tandem::pytorch {

// The torch.distributed backend "tandem", for CPU tensors. It only translates:
// each method describes its tensors to the C ABI, and libtandem.so validates
// the call, compares it among the ranks, moves the data and handles failures.
//
// Every error is a DistBackendError. A call throws one if it refuses its
// arguments; any other reaches the program through the call's Work.
//
// Where PyTorch has renamed a method, this class overrides the older name,
// which every release calls. operations.cc defines the methods that return a
// Work, and backend.cc the others.
//
// Thread-safe.
class Backend final : public c10d::Backend {
 public:
  using AnyWork = c10::intrusive_ptr<c10d::Work>;
  using TensorLists = std::vector<Tensors>;

  // Blocks until all ranks have arrived. Call it without the GIL. See
  // GlobalRanks for `global_ranks`.
  Backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
          std::chrono::milliseconds timeout, std::vector<int64_t> global_ranks);

  // Makes the default group's backend from a group that exists already.
  Backend(std::shared_ptr<Group> group, std::chrono::milliseconds timeout);

  const std::shared_ptr<Group>& group() const { return group_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  // Returns the name of the group's own backend, such as "shm" or "tcp".
  std::string transport() const;

  // NOLINTNEXTLINE(readability-const-return-type): the base class fixes it.
  const std::string getBackendName() const override { return "tandem"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void abort() override { group_->Abort("the program called abort"); }
  void shutdown() override { group_->Close(); }

  // A job that has bound its group to a GPU makes its subgroups by splitting.
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(
      const c10::intrusive_ptr<c10d::Store>& store,
      const std::vector<int>& ranks,
      const c10::intrusive_ptr<Options>& options) override;

  // allocateTensor returns `count` elements in the group's own memory.
  bool supportsTensorAlloc(c10::DeviceIndex /*index*/) override { return true; }
  at::Tensor allocateTensor(int64_t count, at::TensorOptions options) override;

  // Each call between these two is issued at once, as it would be without them.
  // supportsCoalescing stays false, so that batch_isend_irecv returns a Work
  // for each operation, as it does on Gloo.
  void startCoalescing() override;
  AnyWork endCoalescing() override;

  AnyWork barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options,
                        bool names_all_ranks) override;
  AnyWork broadcast(Tensors& tensors,
                    const c10d::BroadcastOptions& options) override;
  AnyWork allreduce(Tensors& tensors,
                    const c10d::AllreduceOptions& options) override;
  AnyWork allreduce_sparse(Tensors& tensors,
                           const c10d::AllreduceOptions& options) override;
  AnyWork allreduce_coalesced(
      Tensors& tensors,
      const c10d::AllreduceCoalescedOptions& options) override;
  AnyWork reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  AnyWork allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  AnyWork _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  AnyWork allgather_coalesced(TensorLists& outputs_by_rank, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  AnyWork allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override;
  AnyWork gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  AnyWork gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return GatherIntoTensor(output, input, options);
  }
#endif
  AnyWork scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  AnyWork reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  AnyWork _reduce_scatter_base(
      at::Tensor& output, at::Tensor& input,
      const c10d::ReduceScatterOptions& options) override;
  AnyWork reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override;
  AnyWork alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override;
  AnyWork alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  AnyWork send(Tensors& tensors, int to, int tag) override;
  AnyWork recv(Tensors& tensors, int from, int tag) override;
  AnyWork recvAnysource(Tensors& tensors, int tag) override;

 private:
  // What PyTorch is to know about a call: see the constructor of Work.
  struct CallInfo {
    c10d::OpType type;
    const char* title;
    TensorList inputs;
    TensorList results;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  };

  // The frame of every method that returns a Work. It makes the Work, and lets
  // `issue` add the operations.
  AnyWork Run(const CallInfo& info, c10::function_ref<void(Call&)> issue);

  // These implement the flat and the coalesced form of their collective.
  AnyWork AllGatherEach(c10d::OpType type, TensorList outputs,
                        TensorList inputs,
                        const c10d::AllgatherOptions& options);
  AnyWork ReduceScatterEach(c10d::OpType type, TensorList outputs,
                            TensorList inputs,
                            const c10d::ReduceScatterOptions& options);

  AnyWork GatherIntoTensor(const at::Tensor& output, const at::Tensor& input,
                           const c10d::GatherOptions& options);

  const GlobalRanks global_ranks_;
  const std::shared_ptr<Group> group_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<uint64_t> collectives_ = 0;

  std::mutex coalescing_mutex_;
  // The calls since startCoalescing, or nullopt if there was none.
  std::optional<std::vector<AnyWork>> coalesced_;
};

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_BACKEND_H_
