// A product is cut into one tile for each thread, and oneDNN computes each tile
// on one thread. Its own OpenMP threads are never used: they would spin on the
// cores that the other kernels need, end the process if the system refused one,
// and hang a child made by fork.

#include "tandem/autograd/ops/sgemm.h"

#include <algorithm>

#include "oneapi/dnnl/dnnl.h"
#include "tandem/core/deadline.h"
#include "tandem/core/kernels/parallel.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/status.h"

// Weak, so that they are null where oneDNN was built without OpenMP.
extern "C" [[gnu::weak]] int omp_get_max_threads();
extern "C" [[gnu::weak]] void omp_set_num_threads(int threads);

namespace tandem::autograd {
namespace {

// A tile of fewer multiplications takes about ten microseconds.
constexpr double kMinTileMultiplications = 1 << 19;

// A tile's edges lie at multiples of this, so that it holds whole vectors.
constexpr int64_t kTileAlignment = 16;

// oneDNN allocates a buffer for each call, which grows with the product's
// columns. Calls of at most this many are as fast, and keep the heap tens of
// MiB smaller.
constexpr int64_t kMaxColumnsPerCall = 1024;

// What oneDNN may allocate for its code, and for the buffers of each thread. On
// AVX2 it was measured to take 6 MiB and 2 MiB.
constexpr size_t kCodeBytes = size_t{16} << 20;
constexpr size_t kBufferBytes = size_t{4} << 20;

// Returns the calling thread's OpenMP setting, which a program may have lowered
// to limit its matrix products.
int OpenMpThreads() {
  return omp_get_max_threads != nullptr ? omp_get_max_threads() : INT32_MAX;
}

// Returns ResourceExhausted unless there is memory for oneDNN, which crashes if
// it gets none for the code that it generates.
absl::Status CheckMemoryForOneDnn(double multiplications, int threads) {
  // The check takes as long as a small product. So it is repeated only after a
  // millisecond, or for a larger product.
  thread_local Deadline checked_until = Deadline::After(absl::ZeroDuration());
  thread_local double largest_checked = 0;
  if (multiplications <= largest_checked && !checked_until.Expired()) {
    return absl::OkStatus();
  }
  TANDEM_RETURN_IF_ERROR(
      CheckMemoryAvailable(kCodeBytes + threads * kBufferBytes, "oneDNN"));
  checked_until = Deadline::After(absl::Milliseconds(1));
  largest_checked = std::max(largest_checked, multiplications);
  return absl::OkStatus();
}

// Returns where band number `band` starts, when `extent` is cut into `bands`.
int64_t BandStart(int64_t extent, int64_t bands, int64_t band) {
  return band == bands
             ? extent
             : extent * band / bands / kTileAlignment * kTileAlignment;
}

absl::Status SgemmOnThisThread(const Matrix<float>& out, const Matrix<float>& a,
                               const Matrix<float>& b, SgemmOptions options) {
  if (out.rows == 0) return absl::OkStatus();
  const auto layout = [](const Matrix<float>& x) {
    return x.is_row_major() ? 'N' : 'T';
  };
  const auto leading_dimension = [](const Matrix<float>& x) {
    return x.is_row_major() ? x.row_stride : x.column_stride;
  };
  const int outer_threads = OpenMpThreads();
  if (omp_set_num_threads != nullptr) omp_set_num_threads(1);
  const int64_t calls =
      (out.columns + kMaxColumnsPerCall - 1) / kMaxColumnsPerCall;
  dnnl_status_t status = dnnl_success;
  for (int64_t call = 0; call < calls && status == dnnl_success; ++call) {
    const int64_t left = BandStart(out.columns, calls, call);
    const Matrix<float> band =
        b.Columns(left, BandStart(out.columns, calls, call + 1));
    status = dnnl_sgemm(layout(a), layout(b), out.rows, band.columns, a.columns,
                        options.scale, a.data, leading_dimension(a), band.data,
                        leading_dimension(b), options.accumulate ? 1 : 0,
                        out.data + left, out.row_stride);
  }
  if (omp_set_num_threads != nullptr) omp_set_num_threads(outer_threads);
  if (status == dnnl_success) return absl::OkStatus();
  if (status == dnnl_out_of_memory) return SystemError("oneDNN", ENOMEM);
  return absl::InternalError(absl::StrFormat(
      "oneDNN's sgemm failed with status %d", static_cast<int>(status)));
}

// Returns into how many bands to cut the rows of `out`, for a grid of `tiles`
// tiles. A tile reads in proportion to its rows plus its columns, so the best
// grid is the one that makes those least.
int RowBands(const Matrix<float>& out, int tiles) {
  const auto reads = [&](int bands) {
    return out.rows / bands + out.columns / (tiles / bands);
  };
  int best = 1;
  for (int bands = 2; bands <= tiles; ++bands) {
    if (tiles % bands == 0 && reads(bands) < reads(best)) best = bands;
  }
  return best;
}

}  // namespace

int SgemmThreadCount() {
  return std::min(kernels::ThreadCount(), OpenMpThreads());
}

absl::Status Sgemm(const Matrix<float>& out, const Matrix<float>& a,
                   const Matrix<float>& b, SgemmOptions options) {
  const double multiplications =
      static_cast<double>(out.rows * out.columns) * a.columns;
  const auto tiles = static_cast<int>(std::clamp<double>(
      multiplications / kMinTileMultiplications, 1, SgemmThreadCount()));
  TANDEM_RETURN_IF_ERROR(CheckMemoryForOneDnn(multiplications, tiles));
  if (tiles == 1) return SgemmOnThisThread(out, a, b, options);
  const int row_bands = RowBands(out, tiles);
  const int column_bands = tiles / row_bands;
  return kernels::TryParallelFor(tiles, 1, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t row_band = tile / column_bands;
      const int64_t column_band = tile % column_bands;
      const int64_t top = BandStart(out.rows, row_bands, row_band);
      const int64_t bottom = BandStart(out.rows, row_bands, row_band + 1);
      const int64_t left = BandStart(out.columns, column_bands, column_band);
      const int64_t right =
          BandStart(out.columns, column_bands, column_band + 1);
      TANDEM_RETURN_IF_ERROR(SgemmOnThisThread(
          out.Rows(top, bottom).Columns(left, right), a.Rows(top, bottom),
          b.Columns(left, right), options));
    }
    return absl::OkStatus();
  });
}

}  // namespace tandem::autograd
