// Instantiates DistributedTest (distributed.h) from the environment variables
// that tandem_distributed_test sets.

#include "tandem/tests/harness/distributed.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace tandem::test {
namespace {

// The variable from which InitProcessGroup takes its default backend.
constexpr char kBackendVariable[] = "TANDEM_BACKEND";

// Splits the value of `variable`, or `fallback` if it is unset, at commas.
std::vector<std::string> ListFromEnvironment(const char* variable,
                                             const char* fallback) {
  const char* const list = std::getenv(variable);
  return absl::StrSplit(list != nullptr ? list : fallback, ',');
}

// Returns the options for each combination of a backend and a world size.
std::vector<RanksOptions> AllJobs() {
  std::vector<RanksOptions> jobs;
  for (const std::string& backend :
       ListFromEnvironment("TANDEM_TEST_BACKENDS", "shm")) {
    for (const std::string& size :
         ListFromEnvironment("TANDEM_TEST_WORLD_SIZES", "2")) {
      jobs.emplace_back(std::stoi(size)).environment[kBackendVariable] =
          backend;
    }
  }
  return jobs;
}

// Returns the suffix of a test's name, such as "shm_2".
std::string NameOfJob(const ::testing::TestParamInfo<RanksOptions>& job) {
  return absl::StrCat(job.param.environment.at(kBackendVariable), "_",
                      job.param.size);
}

INSTANTIATE_TEST_SUITE_P(On, DistributedTest, ::testing::ValuesIn(AllJobs()),
                         NameOfJob);

}  // namespace
}  // namespace tandem::test
