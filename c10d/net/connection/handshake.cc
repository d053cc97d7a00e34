#include "tandem/c10d/net/connection/handshake.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tandem/core/status.h"

namespace tandem::c10d::net {
namespace {

constexpr std::array<char, 6> kMagic = {'t', 'a', 'n', 'd', 'e', 'm'};

}  // namespace

absl::StatusOr<Listing> Listing::Parse(std::string_view text) {
  const std::vector<std::string> fields =
      absl::StrSplit(std::string(text), ' ');
  int version = 0;
  if (!absl::SimpleAtoi(fields[0], &version) || version != kProtocolVersion) {
    return FailedPrecondition("runs another version of Tandem");
  }
  int port = 0;
  if (fields.size() != 6 || fields[1].size() != kSecretBytes ||
      !absl::SimpleAtoi(fields[3], &port) || port < 0 || port > UINT16_MAX) {
    return DataLoss("has a damaged address in the store");
  }
  return Listing{fields[1], fields[2], port, fields[4], fields[5]};
}

std::string Listing::Serialize() const {
  return absl::StrFormat("%d %s %s %d %s %s", kProtocolVersion, secret, address,
                         port, local_name, backend);
}

Hello Hello::Make(std::string_view secret, Channel channel, int from, int to) {
  Hello hello = {kMagic, kProtocolVersion, channel, from, to, {}};
  secret.copy(hello.secret.data(), hello.secret.size());
  return hello;
}

absl::Status Hello::Check(std::string_view own_secret, int rank,
                          int ranks) const {
  if (magic != kMagic) return DataLoss("it does not speak Tandem's protocol");
  if (version != kProtocolVersion) {
    return DataLoss("it speaks version %d of the protocol, not %d", version,
                    kProtocolVersion);
  }
  // Compare every byte, so that the time taken reveals nothing.
  int difference = 0;
  for (size_t i = 0; i < secret.size(); ++i) {
    difference |= secret[i] ^ own_secret[i];
  }
  if (difference != 0) return DataLoss("it lacks the group's secret");
  if (static_cast<size_t>(channel) >= kNumChannels || to != rank ||
      from == rank || from < 0 || from >= ranks) {
    return DataLoss("it names the wrong ranks or channel");
  }
  return absl::OkStatus();
}

}  // namespace tandem::c10d::net
