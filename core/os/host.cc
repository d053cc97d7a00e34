#include "tandem/core/os/host.h"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "tandem/core/status.h"

namespace tandem {
namespace {

// Returns whether `text` has only the characters of a host or interface name.
bool IsName(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_';
  });
}

// Returns whether `text` is an IPv6 address, with or without a zone such as
// "%eth0".
bool IsIpv6Address(const std::string& text) {
  const size_t percent = text.find('%');
  in6_addr parsed;
  return text.find('\0') == std::string::npos &&
         inet_pton(AF_INET6, text.substr(0, percent).c_str(), &parsed) == 1 &&
         (percent == std::string::npos || IsName(text.substr(percent + 1)));
}

// Returns whether `text` is a host name or an IPv4 address. No name has only
// digits and dots, so such text must be a valid address.
bool IsNameOrIpv4Address(const std::string& text) {
  in_addr parsed;
  return IsName(text) &&
         (text.find_first_not_of("0123456789.") != std::string::npos ||
          inet_aton(text.c_str(), &parsed) != 0);
}

// Returns `text` without the brackets that enclose it, if any do.
std::string WithoutBrackets(const std::string& text) {
  return text.starts_with('[') && text.ends_with(']')
             ? text.substr(1, text.size() - 2)
             : text;
}

// Returns why `text` is not a host, worded to follow it in a message.
const char* WhyNotAHost(const std::string& text) {
  if (text.empty()) return "is empty";
  if (text.find("://") != std::string::npos) {
    return "has a scheme in it; give only the name or address";
  }
  if (const size_t colon = text.rfind(':'); colon != std::string::npos) {
    const std::string before = text.substr(0, colon);
    if (IsName(before) || IsIpv6Address(WithoutBrackets(before))) {
      return "has a port in it; give the port separately";
    }
  }
  return "is not a host name or an IP address";
}

}  // namespace

absl::StatusOr<std::string> NormalizeHost(std::string_view typed) {
  std::string host(typed);
  absl::StripAsciiWhitespace(&host);
  if (IsNameOrIpv4Address(host)) return host;
  if (std::string address = WithoutBrackets(host); IsIpv6Address(address)) {
    return address;
  }
  return InvalidArgument("the host \"%s\" %s",
                         absl::CHexEscape(std::string(typed)),
                         WhyNotAHost(host));
}

}  // namespace tandem
