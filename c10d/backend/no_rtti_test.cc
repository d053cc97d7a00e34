// Checks that a backend may be compiled with -fno-rtti, as this file is. The
// front end must therefore never use dynamic_cast or typeid on a Backend.

#include <memory>
#include <string_view>

#include "gtest/gtest.h"
#include "tandem/c10d/backend.h"
#include "tandem/c10d/process_group.h"
#include "tandem/c10d/store/memory_store.h"

namespace tandem::c10d {
namespace {

// A backend for one rank, whose barriers have nothing to wait for.
class SingleRankBackend final : public Backend {
 public:
  std::string_view name() const override { return "single rank"; }
  EventCount& doorbell() override { return event_count_; }
  void Begin(Operation& /*operation*/) override {}
  absl::StatusOr<Progress> Advance(Operation& /*operation*/) override {
    return Progress::kDone;
  }
  absl::Status CheckPeers() override { return absl::OkStatus(); }
  absl::Status BlameStragglers(const Operation& /*operation*/) override {
    return absl::DeadlineExceededError("no rank is late");
  }
  void Fail(const absl::Status& /*cause*/) override {}
  void Close() override {}

 private:
  EventCount event_count_;
};

absl::StatusOr<std::unique_ptr<Backend>> NewSingleRankBackend(
    BackendContext& /*context*/) {
  return std::make_unique<SingleRankBackend>();
}

TEST(BackendTest, NeedsNoRunTimeTypeInformation) {
  const absl::StatusOr<ProcessGroup> group =
      ProcessGroup::Create({.rank = 0,
                            .size = 1,
                            .store = std::make_shared<MemoryStore>(),
                            .backend = NewSingleRankBackend});
  ASSERT_EQ(group.status(), absl::OkStatus());
  EXPECT_EQ(group->Barrier().Wait(), absl::OkStatus());
  EXPECT_EQ(group->Close(), absl::OkStatus());
}

}  // namespace
}  // namespace tandem::c10d
