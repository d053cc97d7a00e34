#include "tandem/tests/harness/distributed.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace tandem::test {
namespace {

constexpr char kBackendVariable[] = "TANDEM_BACKEND";

std::vector<std::string> ListIn(const char* variable, const char* fallback) {
  const char* const list = std::getenv(variable);
  return absl::StrSplit(list != nullptr ? list : fallback, ',');
}

std::vector<RanksOptions> Jobs() {
  std::vector<RanksOptions> jobs;
  for (const std::string& backend : ListIn("TANDEM_TEST_BACKENDS", "shm")) {
    for (const std::string& size : ListIn("TANDEM_TEST_WORLD_SIZES", "2")) {
      jobs.emplace_back(std::stoi(size)).environment[kBackendVariable] =
          backend;
    }
  }
  return jobs;
}

std::string NameOfJob(const ::testing::TestParamInfo<RanksOptions>& job) {
  return absl::StrCat(job.param.environment.at(kBackendVariable), "_",
                      job.param.size);
}

INSTANTIATE_TEST_SUITE_P(On, DistributedTest, ::testing::ValuesIn(Jobs()),
                         NameOfJob);

}  // namespace
}  // namespace tandem::test
