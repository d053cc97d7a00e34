#include "tandem/c10d/nccl/ordering/note.h"

#include <cstring>

namespace tandem::c10d::nccl {

std::optional<Note> Note::Parse(std::string_view bytes) {
  Note note;
  if (bytes.size() != sizeof(note)) return std::nullopt;
  std::memcpy(&note, bytes.data(), sizeof(note));
  const OpKind kind = note.signature.kind;
  const bool has_right_kind =
      note.topic == Topic::kTransfer
          ? kind == OpKind::kSend || kind == OpKind::kRecv
          : IsCollective(kind);
  if (note.topic > Topic::kFirstClose || !has_right_kind ||
      !IsValid(note.signature.dtype()) || note.rank < 0 ||
      note.has_mismatch > 1 || note.is_for_close > 1) {
    return std::nullopt;
  }
  return note;
}

}  // namespace tandem::c10d::nccl
