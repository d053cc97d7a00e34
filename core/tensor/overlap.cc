// Each byte of a tensor lies at its lowest address plus a sum of terms, one for
// each dimension: an index times the magnitude of the stride. Whether two
// indices meet is then whether such a sum can equal a given distance, which
// SumSearch decides.

#include "tandem/core/tensor/overlap.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// The addresses from `begin` up to, but not including, `end`.
struct AddressRange {
  uint64_t begin;
  uint64_t end;
};

// Returns the footprint of a tensor that is not empty.
AddressRange AddressesOf(const Tensor& tensor) {
  const auto first = reinterpret_cast<uintptr_t>(tensor.data());
  if (tensor.is_contiguous()) return {first, first + tensor.nbytes()};
  // FootprintOf cannot fail for the layout of a tensor that exists.
  const Footprint footprint =
      *FootprintOf(tensor.shape(), tensor.strides(), tensor.dtype());
  const uint64_t begin = first - footprint.bytes_before;
  return {begin, begin + footprint.bytes};
}

bool IsSameView(const Tensor& a, const Tensor& b) {
  if (a.data() != b.data() || a.dtype() != b.dtype() ||
      a.shape() != b.shape()) {
    return false;
  }
  for (int dim = 0; dim < a.ndim(); ++dim) {
    if (a.shape()[dim] > 1 && a.strides()[dim] != b.strides()[dim]) {
      return false;
    }
  }
  return true;
}

// A term of a sum: `stride` bytes times any index from 0 to `last`. A footprint
// is less than 2^63 bytes, so the terms of two tensors add up without overflow.
struct StrideTerm {
  uint64_t largest() const { return stride * last; }

  uint64_t stride;
  uint64_t last;
};

using StrideTerms = absl::InlinedVector<StrideTerm, 10>;

// Appends a term for each dimension of `tensor` that has several indices.
void AppendTerms(const Tensor& tensor, StrideTerms& terms) {
  for (int dim = 0; dim < tensor.ndim(); ++dim) {
    if (tensor.shape()[dim] <= 1) continue;
    terms.push_back({std::abs(tensor.strides()[dim]) * SizeOf(tensor.dtype()),
                     static_cast<uint64_t>(tensor.shape()[dim] - 1)});
  }
}

// Returns terms that give the same sums as `terms`, in ascending order of
// stride. Terms that add nothing are dropped, and two terms whose sums are
// evenly spaced become one, as the dimensions of a contiguous tensor do.
StrideTerms MergeTerms(StrideTerms terms) {
  std::ranges::sort(terms, {}, &StrideTerm::stride);
  StrideTerms merged;
  for (const StrideTerm& term : terms) {
    if (term.largest() == 0) continue;
    if (!merged.empty() && term.stride % merged.back().stride == 0 &&
        term.stride / merged.back().stride <= merged.back().last + 1) {
      merged.back().last += term.largest() / merged.back().stride;
    } else {
      merged.push_back(term);
    }
  }
  return merged;
}

// Decides whether terms can add up to a target, by a depth-first search from
// the largest stride down. All the questions put to one object share its steps.
// Once they are used up, gave_up() is true and the answers mean nothing.
class SumSearch {
 public:
  explicit SumSearch(int64_t steps) : steps_left_(steps) {}

  bool CanSum(const StrideTerms& terms, uint64_t target) {
    const StrideTerms merged = MergeTerms(terms);
    uint64_t largest = 0;
    for (const StrideTerm& term : merged) largest += term.largest();
    return target <= largest && Search(merged, largest, target);
  }

  bool gave_up() const { return steps_left_ < 0; }

 private:
  // Returns false if divisibility alone rules `target` out. The terms with the
  // k largest strides add a multiple of those strides' greatest common divisor,
  // so for every k, the other terms must be able to add the remainder.
  static bool RemaindersFit(absl::Span<const StrideTerm> terms,
                            uint64_t largest, uint64_t target) {
    uint64_t divisor = 0;
    for (size_t i = terms.size(); i-- > 0 && divisor != 1;) {
      divisor = std::gcd(divisor, terms[i].stride);
      largest -= terms[i].largest();
      if (target % divisor > largest) return false;
    }
    return true;
  }

  // Takes one step of CanSum. `terms` are in ascending order of stride, and
  // `largest` is their largest sum, which is at least `target`.
  bool Search(absl::Span<const StrideTerm> terms, uint64_t largest,
              uint64_t target) {
    if (--steps_left_ < 0 || !RemaindersFit(terms, largest, target)) {
      return false;
    }
    if (terms.size() <= 1) return true;
    // Try each index of the last term that leaves the others a target within
    // their range. If the strides nest, there are at most two.
    const StrideTerm term = terms.back();
    terms.remove_suffix(1);
    largest -= term.largest();
    const uint64_t first =
        target > largest ? (target - largest - 1) / term.stride + 1 : 0;
    const uint64_t last = std::min(term.last, target / term.stride);
    for (uint64_t index = first; index <= last && !gave_up(); ++index) {
      if (Search(terms, largest, target - index * term.stride)) return true;
    }
    return false;
  }

  int64_t steps_left_;
};

absl::Status TooComplex(const std::string& question) {
  return InvalidArgument(
      "the strides are too complex to tell, within the limit of %d steps, "
      "whether %s",
      kMaxOverlapSteps, question);
}

// Implements OverlapOf, taking its steps from `search`.
absl::StatusOr<Overlap> SearchForOverlap(const Tensor& a, const Tensor& b,
                                         SumSearch& search) {
  if (a.numel() == 0 || b.numel() == 0) return Overlap::kNone;
  const AddressRange of_a = AddressesOf(a);
  const AddressRange of_b = AddressesOf(b);
  if (of_a.end <= of_b.begin || of_b.end <= of_a.begin) return Overlap::kNone;
  if (IsSameView(a, b)) return Overlap::kSameView;
  if (a.is_contiguous() && b.is_contiguous()) return Overlap::kPartial;

  // Count a's bytes upwards from its lowest, and b's downwards from its
  // highest. They meet if the two offsets add up to the distance between those
  // bytes. The first term picks a byte within each of the two elements.
  StrideTerms terms = {{1, SizeOf(a.dtype()) - 1 + SizeOf(b.dtype()) - 1}};
  AppendTerms(a, terms);
  AppendTerms(b, terms);
  const bool meet = search.CanSum(terms, of_b.end - 1 - of_a.begin);
  if (search.gave_up()) {
    return TooComplex(absl::StrFormat("%s overlaps %s", DescribeLayout(a),
                                      DescribeLayout(b)));
  }
  return meet ? Overlap::kPartial : Overlap::kNone;
}

// Implements CheckDisjoint. It divides the list into clusters such that tensors
// of different clusters cannot overlap, and compares pairs only within those.
//
// The first division is by footprint. Interleaved views stay together in it, so
// each cluster is divided again by its addresses modulo one of its strides,
// largest first. Modulo the length of a row, each column of a matrix takes up a
// single element. The choice of stride affects only the time, not the answer.
class DisjointnessCheck {
 public:
  DisjointnessCheck(const char* plural, absl::Span<const Tensor* const> tensors,
                    Repeats repeats)
      : plural_(plural),
        tensors_(tensors),
        repeats_(repeats),
        search_(kMaxOverlapSteps +
                kOverlapStepsPerTensor * std::ssize(tensors)) {}

  absl::Status Run() {
    absl::InlinedVector<Entry, 8> entries;
    entries.reserve(tensors_.size());
    for (size_t index = 0; index < tensors_.size(); ++index) {
      if (tensors_[index] == nullptr || tensors_[index]->numel() == 0) continue;
      const AddressRange footprint = AddressesOf(*tensors_[index]);
      entries.push_back({index, footprint, footprint});
    }
    return Divide(absl::MakeSpan(entries), /*period=*/UINT64_MAX, /*depth=*/0);
  }

 private:
  // How many times a cluster is divided again, which bounds the sorting.
  static constexpr int kMaxDepth = 16;

  // A tensor of the list that is not empty.
  struct Entry {
    size_t index;
    AddressRange footprint;
    // Covers the tensor's addresses modulo the current period. It begins below
    // the period, and wraps round if it ends above it.
    AddressRange residues;
  };

  StrideTerms TermsOf(const Entry& entry) const {
    StrideTerms terms;
    AppendTerms(*tensors_[entry.index], terms);
    return terms;
  }

  // Divides `entries`, whose residues are modulo `period`, into clusters of
  // intersecting residues, and checks each cluster.
  absl::Status Divide(absl::Span<Entry> entries, uint64_t period, int depth) {
    std::ranges::sort(entries, {},
                      [](const Entry& entry) { return entry.residues.begin; });
    // The entries that a wrapped range reaches belong to the last cluster.
    uint64_t wrapped_end = 0;
    for (const Entry& entry : entries) {
      if (entry.residues.end <= period) continue;
      wrapped_end = std::max(wrapped_end, entry.residues.end - period);
    }
    std::ranges::rotate(entries,
                        entries.begin() + CountConnected(entries, wrapped_end));
    while (!entries.empty()) {
      const size_t size = CountConnected(
          entries, std::max(wrapped_end, entries.front().residues.end));
      if (size > 1) {
        TANDEM_RETURN_IF_ERROR(
            CheckCluster(entries.first(size), period, depth));
      }
      entries.remove_prefix(size);
    }
    return absl::OkStatus();
  }

  // Returns how many of the leading `entries` are connected, directly or
  // through each other, to a range of residues that ends at `end`.
  static size_t CountConnected(absl::Span<const Entry> entries, uint64_t end) {
    size_t count = 0;
    while (count < entries.size() && entries[count].residues.begin < end) {
      end = std::max(end, entries[count++].residues.end);
    }
    return count;
  }

  // Checks a cluster that Divide formed modulo `last_period`: by dividing it
  // modulo its next smaller stride if it has one, and otherwise by its pairs.
  absl::Status CheckCluster(absl::Span<Entry> cluster, uint64_t last_period,
                            int depth) {
    uint64_t period = 0;
    for (const Entry& entry : cluster) {
      for (const StrideTerm& term : TermsOf(entry)) {
        if (term.stride < last_period) period = std::max(period, term.stride);
      }
    }
    if (period == 0 || depth == kMaxDepth) return ComparePairs(cluster);
    for (Entry& entry : cluster) {
      const uint64_t begin = entry.footprint.begin % period;
      uint64_t end = begin + SizeOf(tensors_[entry.index]->dtype());
      for (const StrideTerm& term : TermsOf(entry)) {
        if (term.stride % period != 0) end += term.largest();
      }
      entry.residues = {begin, end};
    }
    return Divide(cluster, period, depth + 1);
  }

  // Compares each pair of tensors in `cluster` whose footprints intersect.
  absl::Status ComparePairs(absl::Span<Entry> cluster) {
    std::ranges::sort(cluster, {}, [](const Entry& entry) {
      return std::pair(entry.footprint.begin, entry.index);
    });
    // The earlier entries whose footprints reach the current one, less repeats.
    std::vector<const Entry*> open;
    for (const Entry& entry : cluster) {
      std::erase_if(open, [&](const Entry* earlier) {
        return earlier->footprint.end <= entry.footprint.begin;
      });
      bool is_repeat = false;
      for (size_t i = 0; i < open.size() && !is_repeat; ++i) {
        TANDEM_ASSIGN_OR_RETURN(is_repeat,
                                Compare(std::min(open[i]->index, entry.index),
                                        std::max(open[i]->index, entry.index)));
      }
      if (!is_repeat) open.push_back(&entry);
    }
    return absl::OkStatus();
  }

  // Fails if the tensors at two indices overlap in a way that is not allowed.
  // Otherwise returns whether they are the same view.
  absl::StatusOr<bool> Compare(size_t first, size_t second) {
    const Tensor& a = *tensors_[first];
    const Tensor& b = *tensors_[second];
    const absl::StatusOr<Overlap> overlap = SearchForOverlap(a, b, search_);
    if (!overlap.ok()) {
      return Annotate(overlap.status(),
                      absl::StrFormat("%s %d and %d", plural_, first, second));
    }
    if (*overlap == Overlap::kNone) return false;
    if (*overlap == Overlap::kSameView && repeats_ == Repeats::kAllowed) {
      return true;
    }
    return InvalidArgument("%s %d and %d overlap: %s and %s", plural_, first,
                           second, DescribeLayout(a), DescribeLayout(b));
  }

  const char* const plural_;
  const absl::Span<const Tensor* const> tensors_;
  const Repeats repeats_;
  SumSearch search_;
};

}  // namespace

absl::StatusOr<bool> OverlapsItself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  StrideTerms dims;
  AppendTerms(tensor, dims);
  std::ranges::sort(dims, {}, &StrideTerm::stride);

  // Two indices meet if their difference, times the strides, adds up to zero.
  // Take each dimension in turn as the one with the largest stride in which
  // they differ. The difference is 1 to `last` there, and -`last` to `last` in
  // the inner dimensions; the terms shift both ranges to start at 0.
  SumSearch search(kMaxOverlapSteps);
  StrideTerms inner_terms;
  uint64_t inner_span = 0;
  for (const StrideTerm& dim : dims) {
    // A stride that steps over all the inner dimensions needs no search.
    if (dim.stride <= inner_span) {
      StrideTerms terms = inner_terms;
      terms.push_back({dim.stride, dim.last - 1});
      if (search.CanSum(terms, inner_span - dim.stride)) return true;
    }
    inner_terms.push_back({dim.stride, 2 * dim.last});
    inner_span += dim.largest();
  }
  if (!search.gave_up()) return false;
  return TooComplex(DescribeLayout(tensor) + " repeats its elements");
}

absl::StatusOr<Overlap> OverlapOf(const Tensor& a, const Tensor& b) {
  SumSearch search(kMaxOverlapSteps);
  return SearchForOverlap(a, b, search);
}

absl::Status CheckDisjoint(const char* plural,
                           absl::Span<const Tensor* const> tensors,
                           Repeats repeats) {
  return DisjointnessCheck(plural, tensors, repeats).Run();
}

std::string DescribeLayout(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor.Describe();
  return absl::StrFormat("%s with strides %s", tensor.Describe(),
                         ShapeToString(tensor.strides()));
}

}  // namespace tandem
