// Implements c10d/c10d.h: InitProcessGroup, and the choice of a backend.

#include <set>
#include <string>
#include <utility>

#include "tandem/c10d/c10d.h"
#include "tandem/c10d/launch/placement.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

// The default BackendFactory. It creates shm if all ranks are on one host, tcp
// if each has a host to itself, and otherwise hybrid. Hosts are told apart as
// in Member::IsLocalTo.
absl::StatusOr<std::unique_ptr<Backend>> ChooseByPlacement(
    BackendContext& context) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  std::set<std::pair<std::string, std::string>> hosts;
  for (const Member& member : members) {
    hosts.emplace(member.kernel_id, member.network_id);
  }
  if (hosts.size() == 1) return ShmBackend()(context);
  return hosts.size() == members.size() ? TcpBackend()(context)
                                        : HybridBackend()(context);
}

}  // namespace

absl::StatusOr<ProcessGroup> InitProcessGroup(const InitOptions& options) {
  InitOptions complete = options;
  if (!complete.backend) {
    TANDEM_ASSIGN_OR_RETURN(complete.backend, BackendByName(""));
  }
  return ProcessGroup::Create(complete);
}

absl::StatusOr<BackendFactory> BackendByName(std::string_view name) {
  const std::string variable =
      name.empty() ? ReadVariable("TANDEM_BACKEND") : "";
  if (name.empty()) name = variable;
  if (name.empty()) return ChooseByPlacement;
  if (name == "shm") return ShmBackend();
  if (name == "tcp") return TcpBackend();
  if (name == "ucx") return UcxBackend();
  if (name == "gloo") return GlooBackend();
  if (name == "hybrid") return HybridBackend();
  return InvalidArgument(
      "%sthere is no backend \"%s\"; the choices are shm, tcp, hybrid, ucx and "
      "gloo%s",
      variable.empty() ? "" : "TANDEM_BACKEND: ", name,
      name == "nccl"
          ? ". NCCL needs a device: pass NcclBackend(device) in the options"
          : "");
}

}  // namespace tandem::c10d
