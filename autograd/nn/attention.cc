// CausalAttention of autograd/nn.h. The operands are the queries Q, the keys K
// and the values V. For each head,
//
//   P = softmax(scale * Q K^T), over the keys that each query may see
//   result = dropout(P) V
//
// The kernels take one block of queries at a time, with only the keys that the
// block may see. The backward kernel computes P again instead of saving it.

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "tandem/autograd/nn.h"
#include "tandem/autograd/nn/dropout.h"
#include "tandem/autograd/ops/operation.h"
#include "tandem/autograd/ops/sgemm.h"
#include "tandem/core/kernels/nn/softmax.h"

namespace tandem::autograd::nn {
namespace {

constexpr int64_t kQueriesPerBlock = 64;

// The sizes and settings of one call.
struct Attention {
  int64_t batch;
  int64_t num_queries;
  int64_t num_keys;
  int64_t heads;
  int64_t head_width;
  double scale;
  // It numbers the elements of P as [batch, heads, num_queries, num_keys].
  kernels::DropoutMask dropout;
};

// The queries from `begin` to `end` of one head of one sequence.
class QueryBlock {
 public:
  // `head` counts through the heads of all the sequences.
  QueryBlock(const Attention& attention, int64_t head, int64_t begin)
      : attention_(attention),
        head_(head),
        begin_(begin),
        end_(std::min(begin + kQueriesPerBlock, attention.num_queries)) {}

  // Returns the block's part of a tensor that has the shape of the queries.
  Matrix<float> QueryRows(const Tensor& tensor) const {
    return HeadOf(tensor).Rows(begin_, end_);
  }

  // Returns the rows that the block may see of a tensor that has the shape of
  // the keys.
  Matrix<float> KeyRows(const Tensor& tensor) const {
    return HeadOf(tensor).Rows(0, KeysSeenBy(end_ - 1));
  }

  // Returns `buffer` as a matrix with a row for each query of the block, and a
  // column for each key that the block may see.
  Matrix<float> ScoresIn(std::vector<float>& buffer) const {
    const int64_t keys = KeysSeenBy(end_ - 1);
    buffer.resize((end_ - begin_) * keys);
    return {buffer.data(), end_ - begin_, keys, keys, 1};
  }

  // Sets `p`, which came from ScoresIn, to the block's rows of P.
  absl::Status ComputeWeights(const FusedOp::Tensors& t,
                              const Matrix<float>& p) const {
    TANDEM_RETURN_IF_ERROR(
        Sgemm(p, QueryRows(t.operands[0]), KeyRows(t.operands[1]).Transposed(),
              {.scale = static_cast<float>(attention_.scale)}));
    for (int64_t row = 0; row < p.rows; ++row) {
      const int64_t seen = KeysSeenBy(begin_ + row);
      kernels::SoftmaxInPlace(p.Row(row), 1, seen);
      std::fill(p.Row(row) + seen, p.Row(row) + p.columns, 0);
    }
    return absl::OkStatus();
  }

  // Applies the dropout mask to `scores`, which came from ScoresIn.
  void Drop(const Matrix<float>& scores) const {
    if (attention_.dropout.probability == 0) return;
    for (int64_t row = 0; row < scores.rows; ++row) {
      const int64_t query = head_ * attention_.num_queries + begin_ + row;
      attention_.dropout.Apply(query * attention_.num_keys, scores.Row(row),
                               scores.Row(row), scores.columns);
    }
  }

 private:
  int64_t KeysSeenBy(int64_t query) const {
    return attention_.num_keys - attention_.num_queries + query + 1;
  }

  Matrix<float> HeadOf(const Tensor& tensor) const {
    const int64_t first = head_ % attention_.heads * attention_.head_width;
    return Matrix<float>::Of(tensor, head_ / attention_.heads)
        .Columns(first, first + attention_.head_width);
  }

  const Attention& attention_;
  const int64_t head_;
  const int64_t begin_;
  const int64_t end_;
};

// Two buffers for scores, which a thread reuses for its blocks.
using ScoreBuffers = std::array<std::vector<float>, 2>;

// Calls `visit` for each block. The threads divide the heads, so the blocks of
// one head are visited in order, and may add to the same rows.
absl::Status ForEachBlock(
    const Attention& attention,
    absl::FunctionRef<absl::Status(const QueryBlock&, ScoreBuffers&)> visit) {
  return kernels::TryParallelFor(
      attention.batch * attention.heads,
      kernels::GrainFor(attention.num_queries * attention.num_keys * 8),
      [&](int64_t begin, int64_t end) {
        ScoreBuffers buffers;
        for (int64_t head = begin; head < end; ++head) {
          for (int64_t query = 0; query < attention.num_queries;
               query += kQueriesPerBlock) {
            TANDEM_RETURN_IF_ERROR(visit({attention, head, query}, buffers));
          }
        }
        return absl::OkStatus();
      });
}

absl::Status AttentionForward(const Attention& attention,
                              const FusedOp::Tensors& t) {
  return ForEachBlock(attention,
                      [&](const QueryBlock& block, ScoreBuffers& buffers) {
                        const Matrix<float> p = block.ScoresIn(buffers[0]);
                        TANDEM_RETURN_IF_ERROR(block.ComputeWeights(t, p));
                        block.Drop(p);
                        return Sgemm(block.QueryRows(t.outputs[0]), p,
                                     block.KeyRows(t.operands[2]));
                      });
}

// With G as the result's gradient, and S as that of the scaled scores:
//
//   S = the backward step of the softmax, on dropout(G V^T)
//   dQ = scale * S K      dK = scale * S^T Q      dV = dropout(P)^T G
absl::Status AttentionBackward(const Attention& attention,
                               const FusedOp::Tensors& t) {
  for (const int i : {1, 2}) std::fill_n(t.output(i), t.outputs[i].numel(), 0);
  const auto scale = static_cast<float>(attention.scale);
  return ForEachBlock(attention, [&](const QueryBlock& block,
                                     ScoreBuffers& buffers) {
    const Matrix<float> p = block.ScoresIn(buffers[0]);
    const Matrix<float> s = block.ScoresIn(buffers[1]);
    const Matrix<float> g = block.QueryRows(t.result_gradient);
    TANDEM_RETURN_IF_ERROR(block.ComputeWeights(t, p));
    TANDEM_RETURN_IF_ERROR(
        Sgemm(s, g, block.KeyRows(t.operands[2]).Transposed()));
    block.Drop(s);
    for (int64_t row = 0; row < s.rows; ++row) {
      kernels::SoftmaxBackward(p.Row(row), s.Row(row), s.Row(row), s.columns);
    }
    block.Drop(p);
    TANDEM_RETURN_IF_ERROR(Sgemm(block.QueryRows(t.outputs[0]), s,
                                 block.KeyRows(t.operands[1]), {scale}));
    TANDEM_RETURN_IF_ERROR(Sgemm(block.KeyRows(t.outputs[1]), s.Transposed(),
                                 block.QueryRows(t.operands[0]),
                                 {.scale = scale, .accumulate = true}));
    return Sgemm(block.KeyRows(t.outputs[2]), p.Transposed(), g,
                 {.accumulate = true});
  });
}

// Returns [num_queries, num_keys], with -infinity where a query may not see a
// key and 0 elsewhere, in the type and on the device of `like`.
absl::StatusOr<Tensor> CausalMask(const Attention& attention,
                                  const Tensor& like) {
  const int64_t queries = attention.num_queries;
  const int64_t keys = attention.num_keys;
  TANDEM_ASSIGN_OR_RETURN(const Tensor mask,
                          Tensor::Zeros({queries, keys}, like.dtype()));
  VisitFloatType(mask, [&]<typename T>(std::type_identity<T>) {
    for (int64_t query = 0; query < queries; ++query) {
      const int64_t hidden = queries - 1 - query;
      std::fill_n(mask.data<T>() + (query + 1) * keys - hidden, hidden,
                  -INFINITY);
    }
  });
  return OpContext::Of(like).Copy(mask);
}

Variable ComposedAttention(const Attention& attention,
                           absl::Span<const Variable> in) {
  const absl::StatusOr<Tensor> mask = CausalMask(attention, in[0].value());
  if (!mask.ok()) {
    return Operation("CausalAttention", AddressesOf(in)).Fail(mask.status());
  }
  const auto by_head = [&](const Variable& x) {
    return Transpose(Reshape(x, {attention.batch, x.shape()[1], attention.heads,
                                 attention.head_width}),
                     1, 2);
  };
  const Variable scores =
      MatMul(by_head(in[0]), Transpose(by_head(in[1]))) * attention.scale;
  const Variable weights =
      ApplyMask(Softmax(scores + Variable::Constant(*mask)), attention.dropout);
  return Reshape(Transpose(MatMul(weights, by_head(in[2])), 1, 2),
                 in[0].shape());
}

// Checks the shapes and the options. Takes a random key if there is dropout.
absl::StatusOr<Attention> PlanAttention(const Tensor& q, const Tensor& k,
                                        const Tensor& v,
                                        const AttentionOptions& options) {
  if (q.ndim() != 3 || k.ndim() != 3 || k.shape() != v.shape() ||
      q.shape()[0] != k.shape()[0] || q.shape()[1] > k.shape()[1] ||
      q.shape()[2] != k.shape()[2]) {
    return InvalidArgument(
        "the queries %s, keys %s and values %s do not fit as [batch, length, "
        "width], with no more queries than keys",
        q.Describe(), k.Describe(), v.Describe());
  }
  const int64_t width = q.shape()[2];
  if (options.heads < 1 || options.heads > width ||
      width % options.heads != 0) {
    return InvalidArgument("a width of %d does not divide into %d heads", width,
                           options.heads);
  }
  TANDEM_RETURN_IF_ERROR(CheckDropoutProbability(options.dropout));
  if (options.dropout > 0 && !options.generator) {
    return InvalidArgument("its dropout needs a generator");
  }
  const int64_t head_width = width / options.heads;
  return Attention{
      .batch = q.shape()[0],
      .num_queries = q.shape()[1],
      .num_keys = k.shape()[1],
      .heads = options.heads,
      .head_width = head_width,
      .scale = options.scale.value_or(1 / std::sqrt(head_width)),
      .dropout = {options.dropout,
                  options.dropout > 0 ? options.generator->NextKey() : 0}};
}

}  // namespace

Variable CausalAttention(const Variable& queries, const Variable& keys,
                         const Variable& values,
                         const AttentionOptions& options) {
  const Operation checked("CausalAttention", {&queries, &keys, &values});
  const absl::StatusOr<Attention> attention =
      PlanAttention(queries.value(), keys.value(), values.value(), options);
  if (!attention.ok()) return checked.Fail(attention.status());
  return FusedOp{.name = "CausalAttention",
                 .shape = ShapeOf(queries),
                 .accepts_row_strides = true,
                 .forward = std::bind_front(AttentionForward, *attention),
                 .backward = std::bind_front(AttentionBackward, *attention),
                 .composed = std::bind_front(ComposedAttention, *attention)}
      .Run({queries, keys, values});
}

}  // namespace tandem::autograd::nn
