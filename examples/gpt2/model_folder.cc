#include "tandem/examples/gpt2/model_folder.h"

#include <unistd.h>

#include <array>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "nlohmann/json.hpp"
#include "tandem/core/status.h"

namespace example {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using tandem::InvalidArgument;

constexpr char kConfigFile[] = "config.json";
constexpr char kWeightsFile[] = "model.safetensors";

// The files that are copied to the output as they are, if they exist.
constexpr std::array kOtherFiles = {
    "added_tokens.json",    "generation_config.json", "merges.txt",
    "vocab.json",           "tokenizer.json",         "special_tokens_map.json",
    "tokenizer_config.json"};

// Parses the JSON file `path`, and returns what `use` makes of it. `use` may
// throw, as the JSON library does for a value of the wrong type.
template <typename F>
auto UseJson(const fs::path& path, F use) -> decltype(use(Json())) {
  std::ifstream file(path);
  if (!file) return tandem::SystemError(path.string());
  try {
    return use(Json::parse(file));
  } catch (const std::exception& error) {
    return InvalidArgument("%s: %s", path.string(), error.what());
  }
}

// Sets `value` to the member `key` of `json`, unless that is missing or null.
// Throws unless the member has the type of `value`, and if a number, is
// positive and small enough that no shape overflows.
template <typename T>
void ReadSetting(const Json& json, const char* key, T& value) {
  constexpr int kLargest = 1 << 24;
  const Json given = json.value(key, Json());
  if (given.is_null()) return;
  const bool is_in_range = given.is_number() && given > 0 && given <= kLargest;
  if (std::is_same_v<T, bool>          ? given.is_boolean()
      : std::is_same_v<T, std::string> ? given.is_string()
      : std::is_same_v<T, double>      ? is_in_range
                                  : is_in_range && given.is_number_integer()) {
    value = given.get<T>();
    return;
  }
  throw std::invalid_argument(absl::StrFormat("%s cannot be %s; it could be %s",
                                              key, given.dump(),
                                              Json(value).dump()));
}

absl::StatusOr<Config> ParseConfig(const Json& json) {
  std::string type = "gpt2";
  ReadSetting(json, "model_type", type);
  if (type != "gpt2") {
    throw std::invalid_argument("model_type must be \"gpt2\", not " +
                                Json(type).dump());
  }
  Config config;
  ReadSetting(json, "vocab_size", config.vocabulary);
  ReadSetting(json, "n_positions", config.positions);
  ReadSetting(json, "n_embd", config.width);
  config.hidden_width = 4 * config.width;
  ReadSetting(json, "n_inner", config.hidden_width);
  ReadSetting(json, "n_head", config.heads);
  ReadSetting(json, "n_layer", config.layers);
  ReadSetting(json, "layer_norm_epsilon", config.epsilon);
  ReadSetting(json, "tie_word_embeddings", config.ties_embeddings);
  ReadSetting(json, "scale_attn_weights", config.scales_by_width);
  ReadSetting(json, "scale_attn_by_inverse_layer_idx", config.scales_by_layer);
  if (config.width % config.heads != 0) {
    throw std::invalid_argument("n_embd is not a multiple of n_head");
  }
  namespace autograd = tandem::autograd;
  const std::map<std::string, decltype(config.activation)> activations = {
      {"gelu", autograd::Gelu},
      {"gelu_fast", autograd::nn::GeluTanh},
      {"gelu_new", autograd::nn::GeluTanh},
      {"gelu_pytorch_tanh", autograd::nn::GeluTanh},
      {"relu", autograd::Relu},
      {"silu", autograd::Silu},
      {"swish", autograd::Silu}};
  std::string activation = "gelu_new";
  ReadSetting(json, "activation_function", activation);
  if (!activations.contains(activation)) {
    throw std::invalid_argument("this program has no activation_function " +
                                Json(activation).dump());
  }
  config.activation = activations.at(activation);
  return config;
}

// Returns the name in `weights` of a parameter. Some files leave a prefix out.
std::string StoredName(const tandem::SafetensorsFile& weights,
                       const std::string& name) {
  constexpr std::string_view kPrefix = "transformer.";
  return weights.entries().contains("wte.weight") && name.starts_with(kPrefix)
             ? name.substr(kPrefix.size())
             : name;
}

// Fails unless `weights` has the parameters of `config`, and no others.
absl::Status CheckWeights(const tandem::SafetensorsFile& weights,
                          const Config& config) {
  auto unused = weights.entries();
  if (config.layers > std::ssize(unused)) {
    return InvalidArgument("it has only %d tensors, for %d layers",
                           unused.size(), config.layers);
  }
  for (const auto& [name, shape] : Gpt2::ShapesOf(config)) {
    const auto stored = unused.extract(StoredName(weights, name));
    if (stored.empty()) {
      return InvalidArgument("it has no tensor %s", StoredName(weights, name));
    }
    if (stored.mapped().shape == shape) continue;
    return InvalidArgument("its tensor %s is %s, and by %s should be %s",
                           stored.key(),
                           tandem::ShapeToString(stored.mapped().shape),
                           kConfigFile, tandem::ShapeToString(shape));
  }
  for (const auto& [name, entry] : unused) {
    // Old files hold the attention's constant masks, and a copy of a tied
    // weight.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
        name == "lm_head.weight") {
      continue;
    }
    return InvalidArgument("the model of %s has no place for its tensor %s",
                           kConfigFile, Json(name).dump());
  }
  return absl::OkStatus();
}

// Returns the bytes that a token of GPT-2's vocabulary stands for. It is
// written in UTF-8 with one character for each byte: a printable byte is
// itself, and the others are numbered in order from U+0100.
std::string BytesOfToken(const std::string& token) {
  std::string bytes;
  for (size_t i = 0; i < token.size(); ++i) {
    int code = static_cast<unsigned char>(token[i]);
    if (code >= 0xC2 && code <= 0xC5) {
      code = (code & 0x1F) << 6 | (token[++i] & 0x3F);
    }
    // The unprintable bytes are 0x00 to 0x20, 0x7F to 0xA0, and 0xAD.
    if (code >= 0x100) {
      code = code <= 0x120   ? code - 0x100
             : code <= 0x142 ? code - 0x121 + 0x7F
                             : 0xAD;
    }
    bytes += static_cast<char>(code);
  }
  return bytes;
}

// Writes `content` to `path`. A link there is replaced and not followed, since
// the files of a downloaded model are links into a cache.
absl::Status WriteFile(const fs::path& path, std::istream& content) {
  std::error_code ignored;
  fs::remove(path, ignored);
  std::ofstream file(path, std::ios::binary);
  std::copy(std::istreambuf_iterator<char>(content), {},
            std::ostreambuf_iterator<char>(file));
  file.close();
  return file ? absl::OkStatus()
              : tandem::SystemError("cannot write " + path.string());
}

}  // namespace

absl::StatusOr<ModelFolder> ModelFolder::Open(const fs::path& path) {
  TANDEM_ASSIGN_OR_RETURN(const Config config,
                          UseJson(path / kConfigFile, ParseConfig));
  TANDEM_ASSIGN_OR_RETURN(auto weights,
                          tandem::SafetensorsFile::Open(path / kWeightsFile));
  TANDEM_RETURN_IF_ERROR(tandem::Annotate(CheckWeights(weights, config),
                                          (path / kWeightsFile).string()));
  return ModelFolder(path, config, std::move(weights));
}

absl::StatusOr<Gpt2> ModelFolder::Load(
    const tandem::Allocator& allocator) const {
  TANDEM_ASSIGN_OR_RETURN(Gpt2 model, Gpt2::Allocate(config_, allocator));
  for (const auto& [name, value] : model.parameters().tensors()) {
    TANDEM_RETURN_IF_ERROR(
        weights_.ReadInto(StoredName(weights_, name), value));
  }
  return model;
}

absl::StatusOr<std::map<int64_t, std::string>> ModelFolder::ReadVocabulary()
    const {
  using Vocabulary = std::map<int64_t, std::string>;
  const auto invert = [](const Json& ids) -> absl::StatusOr<Vocabulary> {
    Vocabulary vocabulary;
    for (const auto& item : ids.items()) {
      vocabulary[item.value().get<int64_t>()] = BytesOfToken(item.key());
    }
    return vocabulary;
  };
  if (fs::exists(path_ / "tokenizer.json")) {
    return UseJson(path_ / "tokenizer.json", [&](const Json& json) {
      return invert(json.at("model").at("vocab"));
    });
  }
  if (fs::exists(path_ / "vocab.json")) {
    return UseJson(path_ / "vocab.json", invert);
  }
  return Vocabulary();
}

absl::Status ModelFolder::CheckOutput(const fs::path& output) const {
  std::error_code error;
  fs::create_directories(output, error);
  if (error || access(output.c_str(), W_OK) != 0) {
    return tandem::SystemError("cannot write to " + output.string(),
                               error ? error.value() : errno);
  }
  if (!fs::equivalent(output, path_)) return absl::OkStatus();
  return InvalidArgument("the output, %s, would overwrite the model",
                         output.string());
}

absl::Status ModelFolder::SaveAs(const Gpt2& model,
                                 const fs::path& output) const {
  TANDEM_RETURN_IF_ERROR(tandem::WriteSafetensors(
      output / kWeightsFile, model.parameters().tensors(), {{"format", "pt"}}));
  TANDEM_RETURN_IF_ERROR(UseJson(path_ / kConfigFile, [&](Json json) {
    // Transformers would otherwise round the weights to the type that they had.
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (json.contains(key)) json[key] = "float32";
    }
    json["model_type"] = "gpt2";
    std::istringstream text(json.dump(2) + "\n");
    return WriteFile(output / kConfigFile, text);
  }));
  for (const char* name : kOtherFiles) {
    if (std::ifstream file(path_ / name, std::ios::binary); file) {
      TANDEM_RETURN_IF_ERROR(WriteFile(output / name, file));
    }
  }
  return absl::OkStatus();
}

}  // namespace example
