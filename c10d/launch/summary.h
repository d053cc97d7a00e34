// Formats the summary with which the launcher ends a job that had a failure.

#ifndef TANDEM_C10D_LAUNCH_SUMMARY_H_
#define TANDEM_C10D_LAUNCH_SUMMARY_H_

#include <set>
#include <string>

#include "tandem/c10d/launch/launch_record.h"

namespace tandem::c10d::launcher {

// Returns the last 10 lines of `output` that are not empty, each with a
// newline. Of a progress bar, only the last state is kept. Long lines are cut,
// and control characters and bytes that are not UTF-8 are escaped.
std::string LastLines(const std::string& output);

// Returns the lines of the summary, or nothing if the job had no failure.
// `suspects` are the ids of nodes that have been silent for a short time.
// `show_replaced` asks for the number of replaced ranks even if that is 0.
std::string Summarize(const LaunchRecord& record,
                      const std::set<std::string>& suspects,
                      bool show_replaced);

}  // namespace tandem::c10d::launcher

#endif  // TANDEM_C10D_LAUNCH_SUMMARY_H_
