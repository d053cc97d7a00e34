#ifndef TANDEM_EXAMPLES_GPT2_SAMPLE_H_
#define TANDEM_EXAMPLES_GPT2_SAMPLE_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tandem/examples/gpt2/model.h"

namespace example {

// Returns the first eight of `tokens` after any that are white space, as an
// indented title has. It returns at least one, unless `tokens` is empty.
std::vector<int64_t> ChoosePrompt(
    const std::map<int64_t, std::string>& vocabulary,
    const std::vector<uint16_t>& tokens);

// Returns `tokens`, which must not be empty, followed by `count` more. Each is
// drawn from the 40 that the model finds most likely.
absl::StatusOr<std::vector<int64_t>> Generate(const Gpt2& model,
                                              std::vector<int64_t> tokens,
                                              int64_t count, uint64_t seed);

// Returns the text of `tokens`, fit to print: it is valid UTF-8, and has no
// control characters but newlines and tabs. A token that `vocabulary` lacks is
// shown as its id in brackets.
std::string Decode(const std::map<int64_t, std::string>& vocabulary,
                   const std::vector<int64_t>& tokens);

}  // namespace example

#endif  // TANDEM_EXAMPLES_GPT2_SAMPLE_H_
