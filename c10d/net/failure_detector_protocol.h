// What the failure detectors of two ranks say to each other.

#ifndef TANDEM_C10D_NET_FAILURE_DETECTOR_PROTOCOL_H_
#define TANDEM_C10D_NET_FAILURE_DETECTOR_PROTOCOL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "tandem/c10d/signature.h"

namespace tandem::c10d::failure_detector {

// A message is its topic, a 16-bit length, and that many bytes.
enum class Topic : uint8_t {
  kFailure,   // An encoded Status.
  kClose,     // Nothing.
  kNote,      // A Signature.
  kQuestion,  // Nothing.
  kAnswer,    // The Signature of the last collective begun, if there is one.
};

inline constexpr size_t kMaxMessageBytes = 1016;

std::string Encode(Topic topic, std::string_view bytes = {});
std::string Encode(Topic topic, const std::optional<Signature>& signature);

// All that one peer has said.
//
// Thread-compatible.
class PeerStateParser {
 public:
  // Returns false if the bytes break the protocol.
  bool Add(std::string_view bytes);

  absl::Status failure;
  bool closed = false;
  bool asked = false;
  bool answered = false;
  std::vector<Signature> notes;
  std::optional<Signature> last_seen;  // In a note or an answer.

 private:
  bool Handle(Topic topic, std::string_view bytes);

  std::string unread_;
};

}  // namespace tandem::c10d::failure_detector

#endif  // TANDEM_C10D_NET_FAILURE_DETECTOR_PROTOCOL_H_
