// Modules and launches. The double knows two kernels: a host version of
// Tandem's, and for any other name one that traps.

#include <algorithm>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "tandem/core/device/combination.h"
#include "tandem/core/dtype.h"
#include "tests/cuda_double/machine.h"

namespace tandem::cuda_double {
namespace {

using internal::Combination;

constexpr std::string_view kCombine = "tandem_combine";

// Its address stands for that kernel.
char combine_handle;

CUdeviceptr AddressOf(const Combination::Operand& operand, int64_t offset) {
  return reinterpret_cast<CUdeviceptr>(operand.data) +
         offset * SizeOf(static_cast<DType>(operand.type));
}

Span SpanOf(const Combination::Operand& operand, const Combination& whole) {
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int dim = 0; dim < whole.ndim; ++dim) {
    const int64_t reach = (whole.shape[dim] - 1) * operand.strides[dim];
    (reach < 0 ? lowest : highest) += reach;
  }
  return {AddressOf(operand, lowest),
          AddressOf(operand, highest + 1) - AddressOf(operand, lowest)};
}

struct GlobalMemory {
  template <typename F>
  void Visit(const Combination::Operand& operand, int64_t offset, F visit) {
    std::byte* const element = LocateForKernel(AddressOf(operand, offset));
    has_faulted |= element == nullptr;
    if (has_faulted) return;
    VisitDType(static_cast<DType>(operand.type),
               [&]<typename E>(std::type_identity<E>) {
                 visit(*reinterpret_cast<E*>(element));
               });
  }

  template <typename T>
  T Load(const Combination::Operand& from, int64_t offset) {
    T value = 0;
    Visit(from, offset, [&](auto element) { value = ValueOf<T>(element); });
    return value;
  }

  template <typename T>
  void Store(const Combination::Operand& to, int64_t offset, T value) {
    Visit(to, offset,
          [&]<typename E>(E& element) { element = ValueOf<E>(value); });
  }

  bool has_faulted = false;
};

Work Combine(const Combination& whole) {
  Work work = {.touches = {SpanOf(whole.out, whole)}};
  for (int i = 0; i < whole.num_terms; ++i) {
    work.touches.push_back(SpanOf(whole.terms[i], whole));
  }
  work.run = [whole] {
    GlobalMemory memory;
    // Backwards, since a GPU promises no order.
    for (int64_t index = whole.count; index-- > 0;) {
      CombineAt(whole, index, memory);
    }
    return memory.has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
  };
  return work;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return Call().Check();
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module,
                             const char* name) {
  if (std::strstr(reinterpret_cast<const char*>(module), name) == nullptr) {
    return CUDA_ERROR_NOT_FOUND;
  }
  *function = name == kCombine ? reinterpret_cast<CUfunction>(&combine_handle)
                               : nullptr;
  return Call().Check();
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x,
                        unsigned /*grid_y*/, unsigned /*grid_z*/,
                        unsigned block_x, unsigned /*block_y*/,
                        unsigned /*block_z*/, unsigned /*shared_bytes*/,
                        CUstream stream, void** parameters, void** /*extra*/) {
  const Call call;
  TANDEM_DOUBLE_TRY(call.Check());
  if (grid_x == 0 || block_x == 0 || block_x > 1024) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return call.Enqueue(
      call.Resolve(stream),
      function == nullptr
          ? Work{.run = [] { return CUDA_ERROR_LAUNCH_FAILED; }}
          : Combine(*static_cast<const Combination*>(parameters[0])));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tandem::cuda_double
