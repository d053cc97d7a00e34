#include "fashion_mnist.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>

#include "tandem/core/status.h"

namespace example {
namespace {

using tandem::DataLoss;
using tandem::DType;
using tandem::InvalidArgument;
using tandem::Tensor;

// Reads up to `limit` bytes, or fewer at the end of the file. The buffer grows
// as data arrives, so a header that claims a huge size costs no memory.
absl::StatusOr<std::vector<uint8_t>> ReadUpTo(gzFile file, size_t limit) {
  constexpr size_t kPiece = size_t{1} << 20;
  std::vector<uint8_t> bytes;
  bytes.reserve(std::min(limit, 64 * kPiece));
  // Batches read the images in random order, which huge pages make faster.
  const size_t past_page =
      reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize();
  madvise(bytes.data() - past_page, bytes.capacity(), MADV_HUGEPAGE);
  while (bytes.size() < limit && gzeof(file) == 0) {
    const size_t filled = bytes.size();
    bytes.resize(std::min(filled + kPiece, limit));
    const int count = gzread(file, bytes.data() + filled,
                             static_cast<unsigned>(bytes.size() - filled));
    int error = Z_OK;
    gzerror(file, &error);
    if (error == Z_ERRNO) return tandem::SystemError("cannot read it");
    if (error == Z_MEM_ERROR) return tandem::SystemError("zlib", ENOMEM);
    if (error == Z_BUF_ERROR) return DataLoss("it is truncated");
    if (error != Z_OK) return DataLoss("its compressed data is damaged");
    bytes.resize(filled + count);
  }
  return bytes;
}

// Parses an IDX file of images, or else of labels, and returns the bytes after
// its header. The header is a list of big-endian 32-bit words: 0x0800 plus the
// number of dimensions, and then each dimension's extent.
absl::StatusOr<std::vector<uint8_t>> ReadItems(gzFile file, bool images) {
  const size_t dimensions = images ? 3 : 1;
  const size_t header_bytes = 4 * (1 + dimensions);
  TANDEM_ASSIGN_OR_RETURN(const std::vector<uint8_t> header,
                          ReadUpTo(file, header_bytes));
  std::array<size_t, 4> words = {};
  for (size_t i = 0; i < header.size(); ++i) {
    words[i / 4] = words[i / 4] << 8 | header[i];
  }
  if (header.size() >= 4 && words[0] != 0x0800 + dimensions) {
    return InvalidArgument(
        "it is not an IDX file of %s: it starts with 0x%08x, not 0x%08x",
        images ? "images" : "labels", words[0], 0x0800 + dimensions);
  }
  if (header.size() < header_bytes) {
    return DataLoss("it is truncated: it has only %d bytes", header.size());
  }
  if (images && (words[2] != 28 || words[3] != 28)) {
    return InvalidArgument("its images are %d by %d, not 28 by 28", words[2],
                           words[3]);
  }
  if (words[1] == 0) return InvalidArgument("it holds no items");

  // Asking for one byte more reaches the end, where zlib checks its checksum.
  const size_t expected = words[1] * (images ? kPixels : 1);
  TANDEM_ASSIGN_OR_RETURN(std::vector<uint8_t> items,
                          ReadUpTo(file, expected + 1));
  if (items.size() < expected) {
    return DataLoss("it is truncated: it has %d of %d bytes of data",
                    items.size(), expected);
  }
  if (items.size() > expected) {
    return DataLoss("it has more data than the %d items that its header gives",
                    words[1]);
  }
  return items;
}

// Reads the items of `path` + ".gz", or of `path` if only that exists; zlib
// reads both forms. Updates `path` to name the file that it chose, for the
// caller's error messages.
absl::StatusOr<std::vector<uint8_t>> ReadFile(std::string& path, bool images) {
  struct stat file_info = {};
  if (stat((path + ".gz").c_str(), &file_info) == 0 ||
      stat(path.c_str(), &file_info) != 0) {
    path += ".gz";
  }
  if (S_ISFIFO(file_info.st_mode)) {
    return InvalidArgument("%s: it is a pipe, and every rank must read it",
                           path);
  }
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(
      gzopen(path.c_str(), "rbe"), gzclose);
  if (file == nullptr) {
    return tandem::SystemError(absl::StrFormat(
        "cannot open %s (Debian's package dataset-fashion-mnist has it)",
        path));
  }
  absl::StatusOr<std::vector<uint8_t>> items =
      tandem::CatchExceptions([&] { return ReadItems(file.get(), images); });
  if (!items.ok()) return tandem::Annotate(items.status(), path);
  return items;
}

// Reads the files of images and of labels whose paths start with `stem`, and
// checks that they fit each other.
absl::StatusOr<Examples> ReadExamples(const std::string& stem) {
  std::string images_path = stem + "-images-idx3-ubyte";
  std::string labels_path = stem + "-labels-idx1-ubyte";
  Examples examples;
  TANDEM_ASSIGN_OR_RETURN(examples.pixels,
                          ReadFile(images_path, /*images=*/true));
  TANDEM_ASSIGN_OR_RETURN(examples.labels,
                          ReadFile(labels_path, /*images=*/false));
  if (examples.pixels.size() != examples.labels.size() * kPixels) {
    return InvalidArgument("%s has %d images, but %s has %d labels",
                           images_path, examples.pixels.size() / kPixels,
                           labels_path, examples.size());
  }
  for (int64_t i = 0; i < examples.size(); ++i) {
    if (examples.labels[i] >= kClasses) {
      return InvalidArgument("%s: label %d is %d, and there are %d classes",
                             labels_path, i, examples.labels[i], kClasses);
    }
  }
  return examples;
}

}  // namespace

absl::StatusOr<Batch> Examples::Gather(
    absl::Span<const int64_t> indices,
    const tandem::Allocator& allocator) const {
  const int64_t count = std::ssize(indices);
  Batch batch;
  TANDEM_ASSIGN_OR_RETURN(
      batch.images,
      Tensor::Empty({count, kPixels}, DType::kFloat32, allocator));
  TANDEM_ASSIGN_OR_RETURN(batch.labels,
                          Tensor::Empty({count}, DType::kInt64, allocator));
  for (int64_t row = 0; row < count; ++row) {
    // The images lie at random places, so fetch one while others are converted.
    const int64_t ahead = indices[std::min(row + 3, count - 1)];
    for (int64_t i = 0; i < kPixels; i += 64) {
      __builtin_prefetch(&pixels[ahead * kPixels + i]);
    }
    __builtin_prefetch(&labels[ahead]);
    // A local copy cannot overlap the floats, which lets the loop vectorise.
    std::array<uint8_t, kPixels> image;
    std::memcpy(image.data(), pixels.data() + indices[row] * kPixels, kPixels);
    float* values = batch.images.data<float>() + row * kPixels;
    for (int64_t i = 0; i < kPixels; ++i) values[i] = image[i] * (1.0F / 255);
    batch.labels.data<int64_t>()[row] = labels[indices[row]];
  }
  return batch;
}

absl::StatusOr<Batch> Examples::All() const {
  std::vector<int64_t> indices(size());
  std::iota(indices.begin(), indices.end(), 0);
  return Gather(indices, {});
}

int64_t Batch::CountCorrect(const tandem::Tensor& logits) const {
  int64_t correct = 0;
  for (int64_t row = 0; row < labels.numel(); ++row) {
    const float* scores = logits.data<float>() + row * kClasses;
    correct += std::max_element(scores, scores + kClasses) - scores ==
               labels.data<int64_t>()[row];
  }
  return correct;
}

absl::StatusOr<FashionMnist> FashionMnist::Load(const std::string& folder) {
  if (folder.empty()) {
    return InvalidArgument("no folder was given for the data");
  }
  FashionMnist data;
  TANDEM_ASSIGN_OR_RETURN(data.train, ReadExamples(folder + "/train"));
  TANDEM_ASSIGN_OR_RETURN(data.test, ReadExamples(folder + "/t10k"));
  return data;
}

}  // namespace example
