#include "tandem/c10d/net/connection/address.h"

#include <cstdlib>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "tandem/core/os/network.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

// Returns the result of `use` for the first of the host's addresses that it
// accepts.
absl::StatusOr<std::string> FirstUsable(
    const std::string& host, Deadline deadline,
    absl::FunctionRef<absl::StatusOr<std::string>(const std::string&)> use) {
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                          Resolve(host, deadline));
  absl::StatusOr<std::string> chosen;
  for (const std::string& address : addresses) {
    chosen = use(address);
    if (chosen.ok()) break;
  }
  return chosen;
}

// Returns `address` if this host can listen on it.
absl::StatusOr<std::string> IfOwn(const std::string& address) {
  if (address == "0.0.0.0" || address == "::") {
    return InvalidArgument("peers cannot connect to the address %s", address);
  }
  TANDEM_RETURN_IF_ERROR(ListenTcp(address).status());
  return address;
}

}  // namespace

absl::StatusOr<std::string> ChooseAddress(
    BackendContext& context, const NetworkOptions& options,
    absl::Span<const char* const> variables) {
  const bool has_interface =
      !absl::StripAsciiWhitespace(options.interface).empty();
  if (has_interface && !options.address.empty()) {
    return InvalidArgument("give an interface or an address, not both");
  }
  if (has_interface) return AddressOfInterface(options.interface);
  if (!options.address.empty()) {
    return FirstUsable(options.address, context.deadline(), IfOwn);
  }
  for (const char* variable : variables) {
    const char* const value = std::getenv(variable);
    const std::string list = value != nullptr ? value : "";
    const std::string first = list.substr(0, list.find(','));
    if (absl::StripAsciiWhitespace(first).empty()) continue;
    absl::StatusOr<std::string> address = AddressOfInterface(first);
    TANDEM_RETURN_IF_ERROR(Annotate(address.status(), variable));
    return address;
  }

  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  if (AreOnOneHost(members)) return "127.0.0.1";
  const std::optional<std::string> store_host = context.store_host();
  absl::StatusOr<std::string> address =
      store_host ? FirstUsable(*store_host, context.deadline(), AddressTowards)
                 : FirstUsable(members[context.rank()].host, context.deadline(),
                               IfOwn);
  if (address.ok() && !IsLoopback(*address)) return address;
  if (absl::IsResourceExhausted(address.status())) return address;
  return FailedPrecondition(
      "the ranks are on several hosts, and this one's address is unknown (%s); "
      "name an interface or an address in the options, or an interface in "
      "TANDEM_SOCKET_IFNAME",
      address.ok() ? "found only " + *address : MessageOf(address.status()));
}

}  // namespace tandem::c10d::net
