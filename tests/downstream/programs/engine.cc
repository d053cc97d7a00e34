#include "tandem/autograd/engine/engine.h"

#include <iostream>

namespace {

namespace engine = tandem::autograd::engine;

class Greeter final : public engine::Node {
  std::string_view name() const override { return "Greeter"; }
  bool RunsWithoutGradient() const override { return true; }
  absl::Status Apply(engine::Step& /*step*/) override {
    std::cout << "the node ran\n";
    return absl::OkStatus();
  }
};

}  // namespace

int main() {
  return engine::RunBackward({{{tandem::MakeRef<Greeter>()}}}).ok() ? 0 : 1;
}
