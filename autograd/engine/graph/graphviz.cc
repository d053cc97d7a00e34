// Implements ToGraphviz of engine/engine.h.

#include <string>
#include <string_view>

#include "absl/strings/str_format.h"
#include "tandem/autograd/engine/engine.h"
#include "tandem/autograd/engine/graph/plan.h"

namespace tandem::autograd::engine {
namespace {

// Returns `text` as a quoted DOT string. Graphviz interprets backslashes and
// HTML entities even within quotes, so both are escaped. Control characters
// become spaces.
std::string Quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    if (letter == '&') {
      quoted += "&amp;";
    } else {
      quoted += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return quoted + '"';
}

}  // namespace

std::string ToGraphviz(absl::Span<const Edge> roots) {
  std::string text = "digraph backward {\n";
  Plan plan;
  if (const absl::Status built = plan.Build(roots); !built.ok()) {
    return absl::StrFormat("%s  error [label=%s];\n}\n", text,
                           Quote(built.ToString()));
  }
  for (size_t from = 0; from < plan.tasks().size(); ++from) {
    const Plan::Task& task = plan.tasks()[from];
    const absl::Span<const Edge> edges = task.node->edges();
    absl::StrAppendFormat(&text, "  n%d [label=%s%s];\n", from,
                          Quote(task.node->name()),
                          edges.empty() ? "" : ", shape=box");
    for (size_t i = 0; i < edges.size(); ++i) {
      if (!edges[i].node) continue;
      absl::StrAppendFormat(&text, "  n%d -> n%d", from,
                            plan.TargetsOf(task)[i]);
      if (edges[i].node->num_results() > 1) {
        absl::StrAppendFormat(&text, " [headlabel=%d]", edges[i].result);
      }
      text += ";\n";
    }
  }
  return text + "}\n";
}

}  // namespace tandem::autograd::engine
