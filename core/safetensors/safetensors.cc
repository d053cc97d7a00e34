// Implements core/safetensors.h. A file is the header's size as a little-endian
// uint64, the header (header.h), and the tensors' elements.

#include "tandem/core/safetensors.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

#include "tandem/core/kernels/combine.h"
#include "tandem/core/os/fd.h"
#include "tandem/core/os/files.h"
#include "tandem/core/safetensors/header.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

using internal::Quoted;
using internal::SafetensorsHeader;

static_assert(std::endian::native == std::endian::little);

constexpr size_t kSizeFieldBytes = sizeof(uint64_t);

absl::Status CheckOnCpu(const Tensor& tensor) {
  if (tensor.storage().is_cpu()) return absl::OkStatus();
  return InvalidArgument("it must be on the CPU, and is on %s",
                         tensor.storage().stream().device().name());
}

// Returns the size of the header. The first bytes of a file of any other format
// make it too large, and are shown so that the user can tell what the file is.
absl::StatusOr<uint64_t> ReadHeaderSize(int fd, uint64_t file_bytes) {
  std::string start(std::min<uint64_t>(file_bytes, 32), '\0');
  TANDEM_RETURN_IF_ERROR(ReadAt(fd, 0, start.data(), start.size()));
  if (start.size() < kSizeFieldBytes) {
    return DataLoss("it is not a safetensors file: it has only %d bytes",
                    file_bytes);
  }
  uint64_t size = 0;
  std::memcpy(&size, start.data(), kSizeFieldBytes);
  if (size > SafetensorsHeader::kMaxBytes) {
    return DataLoss(
        "it is not a safetensors file with a header of at most %d bytes: it "
        "starts with %s",
        SafetensorsHeader::kMaxBytes, Quoted(start));
  }
  if (size <= file_bytes - kSizeFieldBytes) return size;
  return DataLoss(
      "the file is cut short: it has %d bytes, and its header alone takes %d",
      file_bytes, kSizeFieldBytes + size);
}

// Gives each tensor its place in `header`, and returns the tensors in that
// order. Larger element types come first, so that every tensor is aligned.
absl::StatusOr<std::vector<const Tensor*>> LayOut(
    const std::map<std::string, Tensor>& tensors, SafetensorsHeader& header) {
  std::vector<const Tensor*> order;
  uint64_t end = 0;
  for (const size_t element_bytes : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (SizeOf(tensor.dtype()) != element_bytes) continue;
      TANDEM_RETURN_IF_ERROR(
          Annotate(CheckOnCpu(tensor), "tensor " + Quoted(name)));
      header.entries[name] = {
          .dtype = tensor.dtype(),
          .shape = {tensor.shape().begin(), tensor.shape().end()},
          .begin = end,
          .end = end + tensor.nbytes()};
      end += tensor.nbytes();
      order.push_back(&tensor);
    }
  }
  return order;
}

absl::Status WriteContent(int fd, const std::map<std::string, Tensor>& tensors,
                          const std::map<std::string, std::string>& metadata) {
  SafetensorsHeader header = {.metadata = metadata};
  TANDEM_ASSIGN_OR_RETURN(const auto order, LayOut(tensors, header));
  TANDEM_ASSIGN_OR_RETURN(const std::string text, header.Format());
  const uint64_t size = text.size();
  TANDEM_RETURN_IF_ERROR(
      WriteAll(fd, {reinterpret_cast<const char*>(&size), kSizeFieldBytes}));
  TANDEM_RETURN_IF_ERROR(WriteAll(fd, text));
  for (const Tensor* tensor : order) {
    TANDEM_ASSIGN_OR_RETURN(const Tensor dense, tensor->Contiguous());
    TANDEM_RETURN_IF_ERROR(WriteAll(fd, {dense.data<char>(), dense.nbytes()}));
  }
  return absl::OkStatus();
}

}  // namespace

struct SafetensorsFile::State {
  // Opens `path`, and sets the other members.
  absl::Status Open() {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    TANDEM_ASSIGN_OR_RETURN(
        fd, Fd::FromCall(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK),
                         "open"));
    struct stat file = {};
    if (fstat(fd.get(), &file) != 0) return SystemError("fstat");
    if (!S_ISREG(file.st_mode)) {
      return InvalidArgument("it is not a plain file");
    }
    TANDEM_ASSIGN_OR_RETURN(const uint64_t size,
                            ReadHeaderSize(fd.get(), file.st_size));
    std::string text(size, '\0');
    TANDEM_RETURN_IF_ERROR(
        ReadAt(fd.get(), kSizeFieldBytes, text.data(), size));
    data_start = kSizeFieldBytes + size;
    TANDEM_ASSIGN_OR_RETURN(
        header, SafetensorsHeader::Parse(text, file.st_size - data_start));
    return absl::OkStatus();
  }

  // Returns `use(entry)` for the tensor called `name`, if Tandem has its type.
  // It adds the names of the file and the tensor to an error.
  absl::Status WithEntry(
      const std::string& name,
      absl::FunctionRef<absl::Status(const Entry&)> use) const {
    const auto found = header.entries.find(name);
    if (found == header.entries.end()) {
      return absl::NotFoundError(
          absl::StrFormat("%s: there is no tensor %s", path, Quoted(name)));
    }
    const Entry& entry = found->second;
    return Annotate(entry.dtype ? use(entry)
                                : Unimplemented("Tandem has no type %s",
                                                Quoted(entry.type_name)),
                    absl::StrFormat("%s: tensor %s", path, Quoted(name)));
  }

  // Implements ReadElements.
  absl::Status ReadElements(const Entry& entry, int64_t first,
                            const Tensor& out) const {
    const DType dtype = *entry.dtype;
    const int64_t count = (entry.end - entry.begin) / SizeOf(dtype);
    if (first < 0 || first > count || out.numel() > count - first) {
      return InvalidArgument("it has %d elements, and so not %d from %d on",
                             count, out.numel(), first);
    }
    TANDEM_RETURN_IF_ERROR(CheckOnCpu(out));
    TANDEM_RETURN_IF_ERROR(out.CheckWritable());
    const bool converts = out.dtype() != dtype;
    if (converts && !(IsFloatingPoint(dtype) && IsFloatingPoint(out.dtype()))) {
      return InvalidArgument("it is %s, and cannot be read as %s",
                             NameOf(dtype), NameOf(out.dtype()));
    }
    if (converts || !out.is_contiguous()) {
      TANDEM_ASSIGN_OR_RETURN(const Tensor stored,
                              Tensor::Empty(out.shape(), dtype));
      TANDEM_RETURN_IF_ERROR(ReadElements(entry, first, stored));
      return converts ? kernels::Combine(out, {{1, stored}}, 0, Stream())
                      : out.CopyFrom(stored);
    }
    out.MarkChanged();
    TANDEM_RETURN_IF_ERROR(
        ReadAt(fd.get(), data_start + entry.begin + first * SizeOf(dtype),
               out.data(), out.nbytes()));
    // In C++, a bool of any other value than 0 or 1 is undefined.
    for (int64_t i = 0; dtype == DType::kBool && i < out.numel(); ++i) {
      out.data<uint8_t>()[i] = out.data<uint8_t>()[i] != 0;
    }
    return absl::OkStatus();
  }

  std::string path;
  Fd fd;
  uint64_t data_start = 0;
  SafetensorsHeader header;
};

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  auto state = std::make_shared<State>();
  state->path = path;
  TANDEM_RETURN_IF_ERROR(
      Annotate(CatchExceptions([&] { return state->Open(); }), path));
  return SafetensorsFile(std::move(state));
}

const std::map<std::string, SafetensorsFile::Entry>& SafetensorsFile::entries()
    const {
  return state_->header.entries;
}

const std::map<std::string, std::string>& SafetensorsFile::metadata() const {
  return state_->header.metadata;
}

absl::StatusOr<Tensor> SafetensorsFile::Read(const std::string& name,
                                             const Allocator& allocator) const {
  Tensor out;
  TANDEM_RETURN_IF_ERROR(state_->WithEntry(name, [&](const Entry& entry) {
    TANDEM_ASSIGN_OR_RETURN(out,
                            Tensor::Empty(entry.shape, *entry.dtype, allocator));
    return state_->ReadElements(entry, 0, out);
  }));
  return out;
}

absl::Status SafetensorsFile::ReadInto(const std::string& name,
                                       const Tensor& out) const {
  return state_->WithEntry(name, [&](const Entry& entry) {
    if (out.shape() == entry.shape) return state_->ReadElements(entry, 0, out);
    return InvalidArgument("its shape is %s, and should be %s",
                           ShapeToString(entry.shape),
                           ShapeToString(out.shape()));
  });
}

absl::Status SafetensorsFile::ReadElements(const std::string& name,
                                           int64_t first,
                                           const Tensor& out) const {
  return state_->WithEntry(name, [&](const Entry& entry) {
    return state_->ReadElements(entry, first, out);
  });
}

absl::Status WriteSafetensors(
    const std::string& path, const std::map<std::string, Tensor>& tensors,
    const std::map<std::string, std::string>& metadata) {
  return Annotate(
      ReplaceFile(path,
                  [&](int fd) { return WriteContent(fd, tensors, metadata); }),
      "cannot write " + path);
}

}  // namespace tandem
