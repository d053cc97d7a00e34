#ifndef TANDEM_EXAMPLES_GPT2_MODEL_FOLDER_H_
#define TANDEM_EXAMPLES_GPT2_MODEL_FOLDER_H_

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/core/safetensors.h"
#include "tandem/examples/gpt2/model.h"

namespace example {

// A GPT-2 model as Transformers saves it: a folder with config.json,
// model.safetensors, and perhaps the tokenizer's files.
class ModelFolder {
 public:
  // Reads the configuration, and opens the weights. Fails if a weight is
  // missing or has the wrong shape, and also if the model has no place for one.
  static absl::StatusOr<ModelFolder> Open(const std::filesystem::path& path);

  const Config& config() const { return config_; }

  // Returns the model, in float32.
  absl::StatusOr<Gpt2> Load(const tandem::Allocator& allocator) const;

  // Returns the bytes that each token stands for, by its id, or nothing if the
  // folder has neither tokenizer.json nor vocab.json.
  absl::StatusOr<std::map<int64_t, std::string>> ReadVocabulary() const;

  // Creates the folder `output` if it is missing, and fails if SaveAs could not
  // write there. It must not be this folder.
  absl::Status CheckOutput(const std::filesystem::path& output) const;

  // Writes `model` to `output`, with this folder's configuration and tokenizer.
  absl::Status SaveAs(const Gpt2& model,
                      const std::filesystem::path& output) const;

 private:
  ModelFolder(std::filesystem::path path, const Config& config,
              tandem::SafetensorsFile weights)
      : path_(std::move(path)), config_(config), weights_(std::move(weights)) {}

  std::filesystem::path path_;
  Config config_;
  tandem::SafetensorsFile weights_;
};

}  // namespace example

#endif  // TANDEM_EXAMPLES_GPT2_MODEL_FOLDER_H_
