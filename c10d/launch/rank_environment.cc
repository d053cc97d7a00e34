#include "tandem/c10d/launch/rank_environment.h"

#include <algorithm>
#include <cstdlib>

#include "tandem/c10d/launch/output_channel.h"
#include "tandem/core/os/limits.h"

namespace tandem::c10d::launcher {

std::map<std::string, std::string> RankEnvironment(const LaunchOptions& options,
                                                   const StoreAddress& store,
                                                   const LaunchRecord& record,
                                                   const Node& node,
                                                   const RankRole& role) {
  const int rank = node.first_rank + role.local_rank;
  // A late node that replaces none has numbers beyond those of the first group.
  const int size = std::max(record.InitialSize(), node.first_rank + node.ranks);
  const int node_count = std::max(record.node_count, node.index + 1);
  std::map<std::string, std::string> variables =
      EnvironmentFor({rank, size}, store);
  variables["LOCAL_RANK"] = std::to_string(role.local_rank);
  variables["LOCAL_WORLD_SIZE"] = std::to_string(node.ranks);

  // Tandem does not use these variables of torchrun and its like. But if they
  // are left over from an outer job, they must not contradict the ones above.
  const std::map<std::string, int> corrections = {
      {"GROUP_RANK", node.index},
      {"NODE_RANK", node.index},
      {"GROUP_WORLD_SIZE", node_count},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", size}};
  for (const auto& [name, value] : corrections) {
    if (std::getenv(name.c_str()) != nullptr ||
        (!options.store.empty() && name.starts_with("GROUP_"))) {
      variables[name] = std::to_string(value);
    }
  }
  // An inherited value that does not apply is made empty, which means unset.
  const std::map<std::string, std::string> replacement = {
      {kReplacesVariable, options.replace > 0 ? "1" : ""},
      {kJoinVariable, role.joins ? "1" : ""},
      {kMemberKeyVariable, role.member_key}};
  for (const auto& [name, value] : replacement) {
    if (!value.empty() || std::getenv(name.c_str()) != nullptr) {
      variables[name] = value;
    }
  }
  // Divide the cores among the ranks, or each would start a thread on every
  // core.
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    variables["OMP_NUM_THREADS"] =
        std::to_string(std::max(UsableCoreCount() / node.ranks, 1));
  }
  // Let the nccl groups of one GPU overlap.
  if (std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT") == nullptr) {
    variables.emplace("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  }
  if (options.prefix_output) variables.merge(TerminalChannelEnvironment());
  return variables;
}

}  // namespace tandem::c10d::launcher
