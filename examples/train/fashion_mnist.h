// Loads the Fashion-MNIST data set, and turns its examples into batches of
// tensors. The other training examples use it too.

#ifndef TANDEM_EXAMPLES_TRAIN_FASHION_MNIST_H_
#define TANDEM_EXAMPLES_TRAIN_FASHION_MNIST_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tandem/core/tensor.h"

namespace example {

// An image has 28 by 28 grey pixels, and shows one of ten kinds of clothing.
inline constexpr int64_t kPixels = int64_t{28} * 28;
inline constexpr int64_t kClasses = 10;

// The inputs and targets of n examples, as contiguous CPU tensors.
struct Batch {
  // Returns how many rows of `logits`, a contiguous float32 [n, kClasses], are
  // highest at their example's label.
  int64_t CountCorrect(const tandem::Tensor& logits) const;

  tandem::Tensor images;  // float32 [n, kPixels], from 0 to 1.
  tandem::Tensor labels;  // int64 [n].
};

// Labelled images, kept as bytes until a batch needs them.
struct Examples {
  int64_t size() const { return std::ssize(labels); }

  // Returns a batch of the examples at `indices`, which must be below size().
  // Its memory comes from `allocator`, which must be on the CPU; {} is the
  // default.
  absl::StatusOr<Batch> Gather(absl::Span<const int64_t> indices,
                               const tandem::Allocator& allocator) const;

  // Returns all the examples as one batch.
  absl::StatusOr<Batch> All() const;

  std::vector<uint8_t> pixels;  // kPixels for each example.
  std::vector<uint8_t> labels;  // One for each example, below kClasses.
};

// Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando
// Research.
struct FashionMnist {
  // Reads the four IDX files in `folder`, gzipped or not, and checks them.
  static absl::StatusOr<FashionMnist> Load(const std::string& folder);

  Examples train;
  Examples test;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_TRAIN_FASHION_MNIST_H_
