// The methods of Backend that issue operations. Each checks what only PyTorch's
// conventions demand, such as the length of a list, and leaves all other checks
// to libtandem.so.

#include <algorithm>
#include <string>
#include <vector>

#include "tandem/integrations/pytorch/native/backend/backend.h"
#include "tandem/integrations/pytorch/native/backend/errors.h"
#include "tandem/integrations/pytorch/native/backend/sparse.h"
#include "tandem/integrations/pytorch/native/backend/tensors.h"

namespace tandem::pytorch {
namespace {

using AnyWork = Backend::AnyWork;
using c10d::OpType;

// Throws unless a list that a call took has the `expected` length.
void CheckLength(const char* what, size_t length, size_t expected) {
  if (length == expected) return;
  Fail(c10::str("the call takes ", expected, " ", what, ", and has ", length));
}

// Returns the one tensor of `tensors`. PyTorch passes a list for historical
// reasons.
const at::Tensor& Only(const Tensors& tensors) {
  CheckLength("tensor", tensors.size(), 1);
  return tensors[0];
}

// Returns the one list in `lists`, which has a tensor for each rank.
TensorList PartsIn(const Backend::TensorLists& lists, const Call& call) {
  CheckLength("list of tensors", lists.size(), 1);
  CheckLength("tensors, one for each rank", lists[0].size(), call.size());
  return lists[0];
}

// Returns the first list in `lists`, or an empty one, before they are checked.
TensorList FirstOf(const Backend::TensorLists& lists) {
  return lists.empty() ? TensorList() : TensorList(lists[0]);
}

// Returns the number of elements in each rank's part of `tensor`, given the
// number of rows. With no `splits`, the ranks have equally many rows.
std::vector<int64_t> CountsOfRows(const at::Tensor& tensor,
                                  std::vector<int64_t> splits, int ranks) {
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (splits.empty()) splits.assign(ranks, rows / ranks);
  CheckLength("split sizes, one for each rank", splits.size(), ranks);
  int64_t rows_left = rows;
  for (const int64_t split : splits) {
    rows_left = split < 0 || rows_left < 0 ? -1 : rows_left - split;
  }
  if (rows_left != 0) {
    Fail(c10::str("the split sizes ", c10::IntArrayRef(splits),
                  " do not divide a tensor of ", rows, " rows"));
  }
  const int64_t row_count = CountOf(tensor) / std::max<int64_t>(rows, 1);
  for (int64_t& split : splits) split *= row_count;
  return splits;
}

// Issues one allreduce for `tensors`, which have the same type.
void AllReduceDense(Call& call, TensorList tensors, const c10d::ReduceOp& op) {
  const tandem_reduce_op reduction = ToReduceOp(op, tensors[0].scalar_type());
  for (const at::Tensor& tensor : tensors) {
    Premultiplied(tensor, op, /*in_place=*/true);
  }
  call.Issue({.kind = TANDEM_ALL_REDUCE, .outputs = tensors, .op = reduction});
}

// Returns the error of a monitored barrier. It starts with the words that
// programs which are written for Gloo look for.
std::string DescribeMonitoredFailure(const tandem_error* error,
                                     c10::IntArrayRef global_ranks, int rank,
                                     bool names_all_ranks) {
  const int* first = nullptr;
  const size_t count = tandem_error_ranks(error, &first);
  if (count == 0) return Describe(error);
  const c10::ArrayRef<int> ranks(first, names_all_ranks ? count : 1);
  return c10::str(names_all_ranks ? "Ranks " : "Rank ", c10::Join(", ", ranks),
                  " failed to pass monitoredBarrier: ",
                  Describe(error, global_ranks, rank));
}

}  // namespace

AnyWork Backend::barrier(const c10d::BarrierOptions& options) {
  return Run({OpType::BARRIER, "tandem:barrier", {}, {}, options.timeout},
             [](Call& call) { call.Issue({.kind = TANDEM_BARRIER}); });
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options,
                               bool names_all_ranks) {
  tandem_future* future = nullptr;
  // As on Gloo, the timeout counts from when rank 0 arrives.
  const AnyWork work =
      Run({OpType::BARRIER,
           "tandem:monitored_barrier",
           {},
           {},
           rank_ == 0 ? options.timeout : c10d::kUnsetTimeout},
          [&](Call& call) { future = call.Issue({.kind = TANDEM_BARRIER}); });
  AwaitFinal(future);
  const Owned<tandem_error> error(tandem_future_wait(future));
  if (error) {
    Fail(DescribeMonitoredFailure(error.get(), *global_ranks_, rank_,
                                  names_all_ranks));
  }
  work->wait();
}

AnyWork Backend::broadcast(Tensors& tensors,
                           const c10d::BroadcastOptions& options) {
  return Run({OpType::BROADCAST, "tandem:broadcast", tensors, tensors,
              options.timeout},
             [&](Call& call) {
               call.Issue({.kind = TANDEM_BROADCAST,
                           .outputs = Only(tensors),
                           .root = options.rootRank});
             });
}

AnyWork Backend::allreduce(Tensors& tensors,
                           const c10d::AllreduceOptions& options) {
  const bool is_sparse = !tensors.empty() && tensors[0].is_sparse();
  return Run({OpType::ALLREDUCE,
              is_sparse ? "tandem:sparse_all_reduce" : "tandem:all_reduce",
              tensors, tensors, options.timeout},
             [&](Call& call) {
               if (is_sparse) {
                 AllReduceSparse(call, Only(tensors), options.reduceOp);
               } else {
                 AllReduceDense(call, Only(tensors), options.reduceOp);
               }
             });
}

AnyWork Backend::allreduce_sparse(Tensors& tensors,
                                  const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

AnyWork Backend::allreduce_coalesced(
    Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  return Run({OpType::ALLREDUCE_COALESCED, "tandem:all_reduce", tensors,
              tensors, options.timeout},
             [&](Call& call) {
               // Each run of tensors of one type is one operation.
               for (TensorList rest = tensors; !rest.empty();) {
                 size_t run = 1;
                 while (run < rest.size() &&
                        rest[run].scalar_type() == rest[0].scalar_type()) {
                   ++run;
                 }
                 AllReduceDense(call, rest.slice(0, run), options.reduceOp);
                 rest = rest.slice(run);
               }
             });
}

AnyWork Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return Run(
      {OpType::REDUCE, "tandem:reduce", tensors, tensors, options.timeout},
      [&](Call& call) {
        const at::Tensor& tensor = Only(tensors);
        const tandem_reduce_op op =
            ToReduceOp(options.reduceOp, tensor.scalar_type());
        call.Issue({.kind = TANDEM_REDUCE,
                    .outputs = Premultiplied(tensor, options.reduceOp,
                                             rank_ == options.rootRank),
                    .root = options.rootRank,
                    .op = op});
      });
}

AnyWork Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  return Run({OpType::ALLGATHER, "tandem:all_gather", inputs, FirstOf(outputs),
              options.timeout},
             [&](Call& call) {
               const TensorList parts = PartsIn(outputs, call);
               call.Issue({.kind = TANDEM_ALL_GATHER,
                           .inputs = Only(inputs),
                           .outputs = parts,
                           .output_counts = CountsOf(parts)});
             });
}

AnyWork Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  return AllGatherEach(OpType::_ALLGATHER_BASE, output, input, options);
}

AnyWork Backend::allgather_into_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return AllGatherEach(OpType::COALESCED, outputs, inputs, options);
}

AnyWork Backend::AllGatherEach(OpType type, TensorList outputs,
                               TensorList inputs,
                               const c10d::AllgatherOptions& options) {
  return Run({type, "tandem:all_gather", inputs, outputs, options.timeout},
             [&](Call& call) {
               CheckLength("outputs", outputs.size(), inputs.size());
               for (size_t i = 0; i < inputs.size(); ++i) {
                 call.Issue({.kind = TANDEM_ALL_GATHER,
                             .inputs = inputs[i],
                             .outputs = outputs[i]});
               }
             });
}

AnyWork Backend::allgather_coalesced(TensorLists& outputs_by_rank,
                                     Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  Tensors results;
  for (const Tensors& list : outputs_by_rank) {
    results.insert(results.end(), list.begin(), list.end());
  }
  return Run(
      {OpType::ALLGATHER_COALESCED, "tandem:all_gather", inputs, results,
       options.timeout},
      [&](Call& call) {
        CheckLength("lists, one for each rank", outputs_by_rank.size(), size_);
        for (const Tensors& list : outputs_by_rank) {
          CheckLength("outputs in each list", list.size(), inputs.size());
        }
        for (size_t i = 0; i < inputs.size(); ++i) {
          Tensors parts;
          for (const Tensors& list : outputs_by_rank) parts.push_back(list[i]);
          call.Issue({.kind = TANDEM_ALL_GATHER,
                      .inputs = inputs[i],
                      .outputs = parts,
                      .output_counts = CountsOf(parts)});
        }
      });
}

AnyWork Backend::gather(TensorLists& outputs, Tensors& inputs,
                        const c10d::GatherOptions& options) {
  return Run({OpType::GATHER, "tandem:gather", inputs, FirstOf(outputs),
              options.timeout},
             [&](Call& call) {
               const TensorList parts = rank_ == options.rootRank
                                            ? PartsIn(outputs, call)
                                            : TensorList();
               call.Issue({.kind = TANDEM_GATHER,
                           .inputs = Only(inputs),
                           .outputs = parts,
                           .output_counts = CountsOf(parts),
                           .root = options.rootRank});
             });
}

AnyWork Backend::GatherIntoTensor(const at::Tensor& output,
                                  const at::Tensor& input,
                                  const c10d::GatherOptions& options) {
  const TensorList whole =
      rank_ == options.rootRank ? TensorList(output) : TensorList();
  return Run({OpType::GATHER, "tandem:gather", input, whole, options.timeout},
             [&](Call& call) {
               call.Issue({.kind = TANDEM_GATHER,
                           .inputs = input,
                           .outputs = whole,
                           .root = options.rootRank});
             });
}

AnyWork Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  return Run({OpType::SCATTER, "tandem:scatter", FirstOf(inputs), outputs,
              options.timeout},
             [&](Call& call) {
               const TensorList parts = rank_ == options.rootRank
                                            ? PartsIn(inputs, call)
                                            : TensorList();
               call.Issue({.kind = TANDEM_SCATTER,
                           .inputs = parts,
                           .outputs = Only(outputs),
                           .input_counts = CountsOf(parts),
                           .root = options.rootRank});
             });
}

AnyWork Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return Run({OpType::REDUCE_SCATTER, "tandem:reduce_scatter", FirstOf(inputs),
              outputs, options.timeout},
             [&](Call& call) {
               const at::Tensor& output = Only(outputs);
               const tandem_reduce_op op =
                   ToReduceOp(options.reduceOp, output.scalar_type());
               Tensors parts;
               for (const at::Tensor& part : PartsIn(inputs, call)) {
                 parts.push_back(
                     Premultiplied(part, options.reduceOp, /*in_place=*/false));
               }
               call.Issue({.kind = TANDEM_REDUCE_SCATTER,
                           .inputs = parts,
                           .outputs = output,
                           .input_counts = CountsOf(parts),
                           .op = op});
             });
}

AnyWork Backend::_reduce_scatter_base(
    at::Tensor& output, at::Tensor& input,
    const c10d::ReduceScatterOptions& options) {
  return ReduceScatterEach(OpType::_REDUCE_SCATTER_BASE, output, input,
                           options);
}

AnyWork Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs,
    const c10d::ReduceScatterOptions& options) {
  return ReduceScatterEach(OpType::COALESCED, outputs, inputs, options);
}

AnyWork Backend::ReduceScatterEach(OpType type, TensorList outputs,
                                   TensorList inputs,
                                   const c10d::ReduceScatterOptions& options) {
  return Run(
      {type, "tandem:reduce_scatter", inputs, outputs, options.timeout},
      [&](Call& call) {
        CheckLength("outputs", outputs.size(), inputs.size());
        for (size_t i = 0; i < inputs.size(); ++i) {
          const tandem_reduce_op op =
              ToReduceOp(options.reduceOp, inputs[i].scalar_type());
          call.Issue({.kind = TANDEM_REDUCE_SCATTER,
                      .inputs = Premultiplied(inputs[i], options.reduceOp,
                                              /*in_place=*/false),
                      .outputs = outputs[i],
                      .op = op});
        }
      });
}

AnyWork Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& output_splits,
                               std::vector<int64_t>& input_splits,
                               const c10d::AllToAllOptions& options) {
  return Run({OpType::ALLTOALL_BASE, "tandem:all_to_all", input, output,
              options.timeout},
             [&](Call& call) {
               std::vector<int64_t> input_counts =
                   CountsOfRows(input, input_splits, size_);
               std::vector<int64_t> output_counts =
                   CountsOfRows(output, output_splits, size_);
               // Without counts, ranks that disagree get an error that has each
               // one's size.
               if (input_splits.empty() && output_splits.empty()) {
                 input_counts.clear();
                 output_counts.clear();
               }
               call.Issue({.kind = TANDEM_ALL_TO_ALL,
                           .inputs = input,
                           .outputs = output,
                           .input_counts = input_counts,
                           .output_counts = output_counts});
             });
}

AnyWork Backend::alltoall(Tensors& outputs, Tensors& inputs,
                          const c10d::AllToAllOptions& options) {
  return Run(
      {OpType::ALLTOALL, "tandem:all_to_all", inputs, outputs, options.timeout},
      [&](Call& call) {
        CheckLength("inputs, one for each rank", inputs.size(), size_);
        CheckLength("outputs, one for each rank", outputs.size(), size_);
        call.Issue({.kind = TANDEM_ALL_TO_ALL,
                    .inputs = inputs,
                    .outputs = outputs,
                    .input_counts = CountsOf(inputs),
                    .output_counts = CountsOf(outputs)});
      });
}

AnyWork Backend::send(Tensors& tensors, int to, int tag) {
  return Run({OpType::SEND, "tandem:send", tensors, tensors}, [&](Call& call) {
    call.Transfer(Only(tensors), /*sends=*/true, to, tag);
  });
}

AnyWork Backend::recv(Tensors& tensors, int from, int tag) {
  return Run({OpType::RECV, "tandem:recv", tensors, tensors}, [&](Call& call) {
    call.Transfer(Only(tensors), /*sends=*/false, from, tag);
  });
}

AnyWork Backend::recvAnysource(Tensors& tensors, int tag) {
  return Run({OpType::RECVANYSOURCE, "tandem:recvAnySource", tensors, tensors},
             [&](Call& call) {
               call.Transfer(Only(tensors), /*sends=*/false, TANDEM_ANY_RANK,
                             tag);
             });
}

}  // namespace tandem::pytorch
