#include "tandem/examples/gpt2/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "tandem/core/status.h"

namespace example {
namespace {

constexpr size_t kCandidates = 40;

// Draws an index from the softmax of the kCandidates largest of `logits`.
absl::StatusOr<int64_t> Draw(absl::Span<const float> logits,
                             std::mt19937_64& random) {
  if (!std::ranges::all_of(logits, [](float x) { return std::isfinite(x); })) {
    return tandem::DataLoss("the model's logits are not finite");
  }
  std::vector<int64_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<double> weights(std::min(kCandidates, ids.size()));
  std::partial_sort(
      ids.begin(), ids.begin() + weights.size(), ids.end(),
      [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = std::exp(logits[ids[i]] - logits[ids[0]]);
  }
  return ids[std::discrete_distribution<>(weights.begin(),
                                          weights.end())(random)];
}

}  // namespace

std::vector<int64_t> ChoosePrompt(
    const std::map<int64_t, std::string>& vocabulary,
    const std::vector<uint16_t>& tokens) {
  auto first = std::ranges::find_if(tokens, [&](int64_t token) {
    return Decode(vocabulary, {token}).find_first_not_of(" \n\t") !=
           std::string::npos;
  });
  if (first == tokens.end()) first = tokens.begin();
  return {first, first + std::min<int64_t>(tokens.end() - first, 8)};
}

absl::StatusOr<std::vector<int64_t>> Generate(const Gpt2& model,
                                              std::vector<int64_t> tokens,
                                              int64_t count, uint64_t seed) {
  const tandem::autograd::NoGradScope no_grad;
  std::mt19937_64 random(seed);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t length =
        std::min(std::ssize(tokens), model.config().positions);
    const auto context =
        tandem::Tensor::Borrow(absl::MakeSpan(tokens).last(length));
    const Gpt2::Variable logits =
        model.NextLogits(*context.Reshape({1, length}));
    TANDEM_RETURN_IF_ERROR(logits.status());
    TANDEM_ASSIGN_OR_RETURN(
        tokens.emplace_back(),
        Draw(absl::MakeConstSpan(logits.value().data<float>(),
                                 logits.value().numel()),
             random));
  }
  return tokens;
}

std::string Decode(const std::map<int64_t, std::string>& vocabulary,
                   const std::vector<int64_t>& tokens) {
  std::string bytes;
  for (const int64_t token : tokens) {
    const auto found = vocabulary.find(token);
    bytes += found != vocabulary.end() ? found->second
                                       : absl::StrCat("[", token, "]");
  }
  // A token may be a part of a character. The JSON library replaces such parts.
  using Json = nlohmann::json;
  std::string text = Json::parse(
      Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace));
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F) {
      text[i] = '?';
    }
    // These are the two bytes of U+0080 to U+009F.
    if (byte == 0xC2 && (text[i + 1] & 0xE0) == 0x80) text.replace(i, 2, "?");
  }
  return text;
}

}  // namespace example
