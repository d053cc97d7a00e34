#include "tandem/c10d/net/failure_detector_protocol.h"

#include <cstring>

#include "tandem/c10d/fault.h"

namespace tandem::c10d::failure_detector {
namespace {

constexpr size_t kHeadBytes = 3;

}  // namespace

std::string Encode(Topic topic, std::string_view bytes) {
  std::string message = {static_cast<char>(topic),
                         static_cast<char>(bytes.size()),
                         static_cast<char>(bytes.size() >> 8)};
  return message.append(bytes);
}

std::string Encode(Topic topic, const std::optional<Signature>& signature) {
  if (!signature) return Encode(topic);
  return Encode(topic,
                std::string_view(reinterpret_cast<const char*>(&*signature),
                                 sizeof(Signature)));
}

bool PeerStateParser::Add(std::string_view bytes) {
  std::string_view rest = unread_.append(bytes);
  while (rest.size() >= kHeadBytes) {
    const size_t length =
        static_cast<uint8_t>(rest[1]) | static_cast<uint8_t>(rest[2]) << 8;
    if (length > kMaxMessageBytes) return false;
    if (rest.size() < kHeadBytes + length) break;
    if (!Handle(static_cast<Topic>(rest[0]), rest.substr(kHeadBytes, length))) {
      return false;
    }
    rest.remove_prefix(kHeadBytes + length);
  }
  unread_.erase(0, unread_.size() - rest.size());
  return true;
}

bool PeerStateParser::Handle(Topic topic, std::string_view bytes) {
  switch (topic) {
    case Topic::kFailure:
      failure.Update(DecodeStatus(bytes));
      return !failure.ok();
    case Topic::kClose:
      return closed = true;
    case Topic::kQuestion:
      return asked = true;
    case Topic::kAnswer:
      answered = true;
      if (bytes.empty()) return true;
      [[fallthrough]];
    case Topic::kNote: {
      Signature signature;
      if (bytes.size() != sizeof(signature)) return false;
      std::memcpy(&signature, bytes.data(), bytes.size());
      if (!IsValid(signature.dtype())) return false;
      if (topic == Topic::kNote) notes.push_back(signature);
      if (IsCollective(signature.kind)) last_seen = signature;
      return true;
    }
  }
  return false;
}

}  // namespace tandem::c10d::failure_detector
