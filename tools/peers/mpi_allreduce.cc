// MPI's allreduce, timed as //tools/collective_bench times Tandem's.

#include <mpi.h>

#include <cstdlib>
#include <iostream>
#include <memory>
#include <string>
#include <string_view>

#include "tandem/tools/collective_bench/method.h"

namespace {

class MpiAllReduce final : public tandem::bench::Subject {
 public:
  MpiAllReduce(size_t count, bool in_place)
      : count_(count), in_place_(in_place) {}

  std::span<float> input() override { return {input_.get(), count_}; }
  std::span<const float> output() override { return {result(), count_}; }

  float Expected(size_t index) override {
    int ranks = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    return tandem::bench::ExpectedSum(ranks, index);
  }

  void Run() override {
    MPI_Allreduce(in_place_ ? MPI_IN_PLACE : input_.get(), result(),
                  static_cast<int>(count_), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }

  void Barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  double MaxOverRanks(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

 private:
  using Buffer = std::unique_ptr<float, decltype(&std::free)>;

  // From the heap and aligned to a cache line, as Tandem's ordinary tensors
  // are.
  Buffer NewBuffer() const {
    return {static_cast<float*>(
                std::aligned_alloc(64, (count_ * sizeof(float) / 64 + 1) * 64)),
            std::free};
  }
  float* result() const { return in_place_ ? input_.get() : output_.get(); }

  const size_t count_;
  const bool in_place_;
  const Buffer input_ = NewBuffer();
  const Buffer output_ = NewBuffer();
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "Usage: mpi_allreduce in-place|separate BYTES REPORT PROBE\n";
    return 1;
  }
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const int64_t bytes = std::stoll(argv[2]);
  MpiAllReduce subject(bytes / sizeof(float),
                       std::string_view(argv[1]) == "in-place");
  tandem::bench::RoundTripProbe probe(argv[4], rank);
  const auto samples = Measure(subject, rank, probe);
  const bool ok =
      !samples.empty() &&
      (rank != 0 || tandem::bench::WriteReport(argv[3], {{bytes, samples}}));
  if (!ok) {
    std::cerr << "mpi_allreduce: wrong result, or cannot write the report\n";
  }
  MPI_Finalize();
  return ok ? 0 : 1;
}
