// Dropout whose mask is a function of a key and an element's index. The mask
// is never stored, and is the same on any machine and with any threads.

#ifndef TANDEM_CORE_KERNELS_NN_DROPOUT_H_
#define TANDEM_CORE_KERNELS_NN_DROPOUT_H_

#include <cstddef>
#include <cstdint>

namespace tandem::kernels {

// Returns number `index` of the SplitMix64 sequence whose seed is `key`.
constexpr uint64_t RandomBits(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

struct DropoutMask {
  // Sets out[i] to 0 if the mask drops the index first_index + i, and otherwise
  // to x[i] / (1 - probability). `out` may be `x`.
  void Apply(uint64_t first_index, const float* x, float* out,
             size_t count) const;
  void Apply(uint64_t first_index, const double* x, double* out,
             size_t count) const;

  double probability = 0;  // Of dropping an element: from 0 to 1.
  uint64_t key = 0;
};

}  // namespace tandem::kernels

#endif  // TANDEM_CORE_KERNELS_NN_DROPOUT_H_
