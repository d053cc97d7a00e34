// Reads and writes safetensors, Hugging Face's file format for named tensors.
// docs/reference/formats.md describes it. The tensors here must be on the CPU,
// and may be strided.

#ifndef TANDEM_CORE_SAFETENSORS_H_
#define TANDEM_CORE_SAFETENSORS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tandem/core/tensor.h"

namespace tandem {

// An open safetensors file. Tensors are read when they are asked for, straight
// into their own memory. Every error names the file, and the tensor if one is
// at fault.
//
// A copyable, thread-safe handle.
class SafetensorsFile {
 public:
  // What the file's header says of one tensor.
  struct Entry {
    // The format's name for the element type, such as "F32", and Tandem's type
    // for that. A tensor of a type that Tandem lacks cannot be read.
    std::string type_name;
    std::optional<DType> dtype;

    Dims shape;

    // Its bytes are [begin, end), counted from the end of the header.
    uint64_t begin = 0;
    uint64_t end = 0;
  };

  // Opens the file, and checks that its tensors fit their shapes and fill it
  // exactly. Returns DataLoss for a file that is cut short, damaged or of
  // another format, or whose header has more than 100,000,000 bytes.
  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  const std::map<std::string, Entry>& entries() const;
  const std::map<std::string, std::string>& metadata() const;

  // Returns the tensor called `name`, in memory from `allocator`.
  absl::StatusOr<Tensor> Read(const std::string& name,
                              const Allocator& allocator = {}) const;

  // Overwrites `out` with the tensor called `name`, which must have its shape.
  // It converts between floating-point types; other types must be equal.
  absl::Status ReadInto(const std::string& name, const Tensor& out) const;

  // Does what ReadInto does for a part of the tensor: as many elements as `out`
  // has, from number `first` on in row-major order.
  absl::Status ReadElements(const std::string& name, int64_t first,
                            const Tensor& out) const;

 private:
  struct State;

  explicit SafetensorsFile(std::shared_ptr<const State> state)
      : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

// Creates or replaces the file `path`, and returns once it is on the disk.
// After an error or a crash, `path` is either as it was or complete. The names
// and the metadata must be UTF-8. Transformers wants the metadata {{"format",
// "pt"}}.
absl::Status WriteSafetensors(
    const std::string& path, const std::map<std::string, Tensor>& tensors,
    const std::map<std::string, std::string>& metadata = {});

}  // namespace tandem

#endif  // TANDEM_CORE_SAFETENSORS_H_
