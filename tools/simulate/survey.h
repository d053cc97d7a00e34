// What //tools/simulate runs: every collective, mismatches and kills, at one
// size.

#ifndef TANDEM_TOOLS_SIMULATE_SURVEY_H_
#define TANDEM_TOOLS_SIMULATE_SURVEY_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tandem/c10d/algorithms/topology.h"

namespace tandem::simulate {

// A collective in which each rank has a part takes memory as the square of the
// group's size, when all ranks are in one process. Larger groups skip those.
inline constexpr int kMaxRanksWithParts = 2048;

// The result of one simulated collective. The costs are those of the busiest
// rank.
struct Trial {
  std::string name;
  std::string error;  // What went wrong, or empty.
  int rounds = 0;
  int64_t peers = 0;
  int64_t messages = 0;
};

struct Survey {
  std::vector<Trial> trials;
  // Of any rank, in any collective but all-to-all.
  int64_t max_peers_per_rank = 0;
  // Of an allreduce of 8 bytes.
  int allreduce_rounds = 0;
  int64_t allreduce_messages = 0;
};

// Runs every collective, and then `faults` mismatches and as many kills, whose
// victims and moments `seed` chooses.
Survey RunSurvey(const c10d::algorithms::Topology& topology, int faults,
                 uint32_t seed);

}  // namespace tandem::simulate

#endif  // TANDEM_TOOLS_SIMULATE_SURVEY_H_
