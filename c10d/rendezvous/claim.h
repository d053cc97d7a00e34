#ifndef TANDEM_C10D_RENDEZVOUS_CLAIM_H_
#define TANDEM_C10D_RENDEZVOUS_CLAIM_H_

#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/member.h"

namespace tandem::c10d {

// What a process says of itself when it claims a rank. As text it is a word
// that no other claim has, a space, and the Member serialised. The word is the
// id, followed by "@" and the endpoint if there is one.
struct Claim {
  // Parses the result of Serialize. If `text` is damaged, `member` is empty.
  static Claim Parse(const std::string& text) {
    using Pair = std::pair<std::string, std::string>;
    const Pair halves = absl::StrSplit(text, absl::MaxSplits(' ', 1));
    const Pair word = absl::StrSplit(halves.first, absl::MaxSplits('@', 1));
    return {word.first, word.second, Member::Parse(halves.second)};
  }

  std::string Serialize() const {
    return absl::StrFormat("%s%s%s %s", id, endpoint.empty() ? "" : "@",
                           endpoint, member->Serialize());
  }

  std::string DescribeProcess() const {
    return member ? member->Describe() : "an unknown process";
  }

  std::string id;
  std::string endpoint;  // Only rank 0 has one: see LivenessSockets.
  std::optional<Member> member;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_CLAIM_H_
