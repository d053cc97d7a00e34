// What ranks leave for each other in the store.

#include <memory>

#include "tandem/c10d/fault.h"
#include "tandem/c10d/member.h"
#include "tandem/c10d/rendezvous/attempt.h"
#include "tandem/c10d/store/memory_store.h"
#include "tests/fuzz/input.h"

namespace tandem::fuzz {

void Fuzz(Input input) {
  const std::string_view text = input.Take();
  if (const std::optional<c10d::Member> member = c10d::Member::Parse(text)) {
    Require(c10d::Member::Parse(member->Serialize()).has_value() &&
            c10d::CoreShare({*member}, 0) >= 0);
  }

  const absl::Status status = c10d::DecodeStatus(text);
  Require(c10d::DecodeStatus(c10d::EncodeStatus(status)) == status);
  Require(c10d::DecodeStatus(c10d::EncodeStatus(status, 64)).code() ==
          status.code());

  const auto store = std::make_shared<c10d::MemoryStore>();
  Require(store->Set("gate/0/values", text).ok());
  const auto values = c10d::RendezvousAttempt(store, "", {0, 3}).ReadValues(0);
  Require(!values.ok() || values->size() == 3);
}

}  // namespace tandem::fuzz
