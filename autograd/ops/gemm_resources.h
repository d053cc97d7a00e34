#ifndef TANDEM_AUTOGRAD_OPS_GEMM_RESOURCES_H_
#define TANDEM_AUTOGRAD_OPS_GEMM_RESOURCES_H_

#include "absl/status/status.h"

namespace tandem::autograd {

// While in scope, fits the calling thread's products in oneDNN to the process's
// limits. Neither library beneath Gemm survives a refusal: OpenMP exits if it
// gets no thread, and oneDNN crashes if it gets no memory for the code that it
// generates. So both are checked beforehand.
//
// The products use as many threads as OpenMP allows the calling thread, except:
// - no more than the CPU quota has cores, unless OMP_NUM_THREADS is set;
// - one, if they are too small to gain from more;
// - one, once the system has refused this thread the others.
class GemmResources {
 public:
  // `multiplications` is m * n * k, the size of each product.
  explicit GemmResources(double multiplications);
  GemmResources(const GemmResources&) = delete;
  GemmResources& operator=(const GemmResources&) = delete;
  ~GemmResources();

  // Returns ResourceExhausted if oneDNN must not be called, for lack of memory.
  absl::Status CheckMemory() const;

 private:
  const double multiplications_;
  const int outer_threads_;  // OpenMP's setting outside this scope.
  const int threads_;
};

// Implements LimitMatMulThreads of autograd/matmul.h.
void LimitGemmThreads(int threads);

}  // namespace tandem::autograd

#endif  // TANDEM_AUTOGRAD_OPS_GEMM_RESOURCES_H_
