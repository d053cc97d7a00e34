// One rank of the MPI benchmark that tools/compare runs under mpiexec. It times
// one operation at one size, with the loop that //tools/collective_bench uses
// for Tandem, and rank 0 writes the samples to a report.

#include <mpi.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <string_view>

#include "tandem/tools/collective_bench/timing_loop.h"

namespace {

using tandem::bench::ExpectedSum;
using tandem::bench::InputValue;

enum class Kind {
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kSend,
  kBarrier
};

// Returns the operation with that name in //tools/collective_bench. Throws if
// there is none.
Kind KindNamed(const std::string& name) {
  const std::map<std::string, Kind> kinds = {
      {"allreduce", Kind::kAllReduce}, {"broadcast", Kind::kBroadcast},
      {"allgather", Kind::kAllGather}, {"reducescatter", Kind::kReduceScatter},
      {"alltoall", Kind::kAllToAll},   {"send", Kind::kSend},
      {"reduce", Kind::kReduce},       {"gather", Kind::kGather},
      {"scatter", Kind::kScatter},     {"barrier", Kind::kBarrier}};
  return kinds.at(name);
}

// Returns what `query`, MPI_Comm_rank or MPI_Comm_size, gives for
// MPI_COMM_WORLD.
int QueryWorld(int (*query)(MPI_Comm, int*)) {
  int value = 0;
  query(MPI_COMM_WORLD, &value);
  return value;
}

// Adapts one MPI operation to the timing loop. It works on floats. A send goes
// from rank 0 to rank 1 and back.
class MpiCollective final : public tandem::bench::CollectiveUnderTest {
 public:
  // `count` is the number of elements that go from one rank to another. With
  // `in_place`, an allreduce or a reduce leaves its result in its input.
  MpiCollective(Kind kind, int count, bool in_place)
      : kind_(kind),
        count_(count),
        input_(NewBuffer(kind == Kind::kScatter ||
                         kind == Kind::kReduceScatter ||
                         kind == Kind::kAllToAll)),
        output_(in_place || kind == Kind::kBroadcast
                    ? input_
                    : NewBuffer(kind == Kind::kGather ||
                                kind == Kind::kAllGather ||
                                kind == Kind::kAllToAll)) {}

  std::span<float> input() override { return input_; }
  std::span<const float> output() override {
    const bool only_root_has_result =
        kind_ == Kind::kReduce || kind_ == Kind::kGather;
    return only_root_has_result && rank_ != root_ ? std::span<float>()
                                                  : output_;
  }

  float Expected(size_t index) override {
    const auto sender = static_cast<int>(index / count_);
    switch (kind_) {
      case Kind::kAllReduce:
      case Kind::kReduce:
        return ExpectedSum(ranks_, index);
      case Kind::kAllGather:
      case Kind::kGather:
        return InputValue(sender, index % count_);
      case Kind::kScatter:
        return InputValue(0, rank_ * count_ + index);
      case Kind::kReduceScatter:
        return ExpectedSum(ranks_, rank_ * count_ + index);
      case Kind::kAllToAll:
        return InputValue(sender, rank_ * count_ + index % count_);
      default:
        return InputValue(0, index);
    }
  }

  void Run() override {
    float* const in = input_.data();
    float* const out = output_.data();
    if (++root_ == ranks_) root_ = 0;
    switch (kind_) {
      case Kind::kAllReduce:
        MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, count_, MPI_FLOAT,
                      MPI_SUM, MPI_COMM_WORLD);
        break;
      case Kind::kBroadcast:
        MPI_Bcast(in, count_, MPI_FLOAT, root_, MPI_COMM_WORLD);
        break;
      case Kind::kReduce:
        MPI_Reduce(in == out && rank_ == root_ ? MPI_IN_PLACE : in, out, count_,
                   MPI_FLOAT, MPI_SUM, root_, MPI_COMM_WORLD);
        break;
      case Kind::kGather:
        MPI_Gather(in, count_, MPI_FLOAT, out, count_, MPI_FLOAT, root_,
                   MPI_COMM_WORLD);
        break;
      case Kind::kScatter:
        MPI_Scatter(in, count_, MPI_FLOAT, out, count_, MPI_FLOAT, root_,
                    MPI_COMM_WORLD);
        break;
      case Kind::kAllGather:
        MPI_Allgather(in, count_, MPI_FLOAT, out, count_, MPI_FLOAT,
                      MPI_COMM_WORLD);
        break;
      case Kind::kReduceScatter:
        MPI_Reduce_scatter_block(in, out, count_, MPI_FLOAT, MPI_SUM,
                                 MPI_COMM_WORLD);
        break;
      case Kind::kAllToAll:
        MPI_Alltoall(in, count_, MPI_FLOAT, out, count_, MPI_FLOAT,
                     MPI_COMM_WORLD);
        break;
      case Kind::kSend:
        if (rank_ == 0) MPI_Send(in, count_, MPI_FLOAT, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(out, count_, MPI_FLOAT, 1 - rank_, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
        if (rank_ == 1) MPI_Send(out, count_, MPI_FLOAT, 0, 0, MPI_COMM_WORLD);
        break;
      case Kind::kBarrier:
        Barrier();
    }
  }

  void Barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  double MaxOverRanks(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

 private:
  // Allocates `count_` floats, or that many for each rank if `has_all_parts`.
  // The buffer is on the heap and aligned to a cache line, as Tandem's ordinary
  // tensors are. It is never freed.
  std::span<float> NewBuffer(bool has_all_parts) const {
    const size_t count = size_t{1} * count_ * (has_all_parts ? ranks_ : 1);
    return {static_cast<float*>(
                std::aligned_alloc(64, (count * sizeof(float) / 64 + 1) * 64)),
            count};
  }

  const int rank_ = QueryWorld(MPI_Comm_rank);
  const int ranks_ = QueryWorld(MPI_Comm_size);
  int root_ = ranks_ - 1;  // Of the latest Run.
  const Kind kind_;
  const int count_;
  const std::span<float> input_;
  const std::span<float> output_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 6 && argc != 7) {
    std::cerr << "Usage: mpi_collective NAME in-place|separate BYTES REPORT "
                 "PROBE [SAMPLES]\n";
    return 1;
  }
  MPI_Init(&argc, &argv);
  const int rank = QueryWorld(MPI_Comm_rank);
  const int64_t bytes = std::stoll(argv[3]);
  MpiCollective collective(KindNamed(argv[1]),
                           static_cast<int>(bytes / sizeof(float)),
                           std::string_view(argv[2]) == "in-place");
  tandem::bench::RoundTripProbe probe(argv[5], rank);
  const auto samples =
      Measure(collective, rank, probe, argc == 7 ? std::stoul(argv[6]) : 0);
  const bool ok =
      !samples.empty() &&
      (rank != 0 || tandem::bench::WriteReport(argv[4], {{bytes, samples}}));
  if (!ok) {
    std::cerr << "mpi_collective: wrong result, or cannot write the report\n";
  }
  MPI_Finalize();
  return ok ? 0 : 1;
}
