// Fuzzes the parsers of what ranks leave for each other in the store. The whole
// input is tried as a Member, as a Claim, as an encoded Status, and as a
// barrier's values.

#include <memory>

#include "tandem/c10d/fault.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/rendezvous/attempt.h"
#include "tandem/c10d/rendezvous/claim.h"
#include "tandem/c10d/store/memory_store.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {

void Fuzz(Input input) {
  const std::string_view text = input.Take();
  // A Member that parses must serialise to text that parses again.
  if (const std::optional<c10d::Member> member = c10d::Member::Parse(text)) {
    Require(c10d::Member::Parse(member->Serialize()).has_value() &&
            c10d::CoreShare({*member}, 0) >= 0);
  }

  // So must a Claim.
  if (const auto claim = c10d::Claim::Parse(std::string(text)); claim.member) {
    Require(c10d::Claim::Parse(claim.Serialize()).member.has_value());
  }

  // Any decoded Status must survive encoding, and keep its code when cut short.
  const absl::Status status = c10d::DecodeStatus(text);
  Require(c10d::DecodeStatus(c10d::EncodeStatus(status)) == status);
  Require(c10d::DecodeStatus(c10d::EncodeStatus(status, 64)).code() ==
          status.code());

  // ReadValues must fail, or return one value for each of the 3 ranks. The key
  // is the one that holds the values of barrier 0.
  const auto store = std::make_shared<c10d::MemoryStore>();
  Require(store->Set("gate/0/values", text).ok());
  const auto values = c10d::RendezvousAttempt(store, "", {0, 3}).ReadValues(0);
  Require(!values.ok() || values->size() == 3);
}

}  // namespace tandem::fuzz
