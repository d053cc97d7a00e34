#ifndef TANDEM_C10D_RENDEZVOUS_CLAIM_H_
#define TANDEM_C10D_RENDEZVOUS_CLAIM_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tandem/c10d/member.h"

namespace tandem::c10d {

// What a process says of itself when it claims a rank. As text it is a word
// that no other claim has, a space, and the Member serialised. The word is the
// id, the endpoint, and the member key in Base64, separated by "@".
struct Claim {
  // Parses the result of Serialize. If `text` is damaged, `member` is empty.
  static Claim Parse(const std::string& text) {
    using Pair = std::pair<std::string, std::string>;
    const Pair halves = absl::StrSplit(text, absl::MaxSplits(' ', 1));
    std::vector<std::string> word = absl::StrSplit(halves.first, '@');
    word.resize(3);
    Claim claim = {word[0], word[1], Member::Parse(halves.second)};
    absl::Base64Unescape(word[2], &claim.member_key);
    return claim;
  }

  std::string Serialize() const {
    return absl::StrFormat("%s@%s@%s %s", id, endpoint,
                           absl::Base64Escape(member_key), member->Serialize());
  }

  std::string DescribeProcess() const {
    return member ? member->Describe() : "an unknown process";
  }

  std::string id;
  std::string endpoint;  // Only rank 0 has one: see LivenessSockets.
  std::optional<Member> member;
  std::string member_key;  // See Rendezvous::Options.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_RENDEZVOUS_CLAIM_H_
