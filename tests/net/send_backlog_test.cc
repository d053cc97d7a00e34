// Tests the failure detector's backlog of unsent bytes.

#include "tandem/c10d/net/connection/send_backlog.h"

#include <string>

#include "gtest/gtest.h"

namespace tandem::c10d {
namespace {

// Shifting the backlog after each send would move 2 TB here.
TEST(SendBacklogTest, ALongBacklogDrainsInOrderInSmallPieces) {
  constexpr size_t kPieces = 250'000;
  constexpr size_t kPieceBytes = 64;
  const auto piece = [&](size_t index) {
    return std::string(kPieceBytes, static_cast<char>(index % 101));
  };
  SendBacklog backlog;
  for (size_t i = 0; i < kPieces; ++i) backlog.Append(piece(i));
  for (size_t i = 0; i < kPieces; ++i) {
    ASSERT_TRUE(backlog.unsent().starts_with(piece(i))) << i;
    backlog.MarkSent(kPieceBytes);
  }
  EXPECT_TRUE(backlog.empty());
}

}  // namespace
}  // namespace tandem::c10d
