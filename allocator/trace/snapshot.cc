#include "tandem/allocator/snapshot.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

namespace tandem::allocator {
namespace {

// The few values of Python's pickle protocol 2 that a snapshot needs. Each is
// the program that pushes it.
struct Pickled {
  std::string code;
};

std::string LittleEndian(uint64_t value, int bytes) {
  std::string encoded;
  for (int i = 0; i < bytes; ++i) {
    encoded += static_cast<char>(value >> (8 * i));
  }
  return encoded;
}

Pickled Integer(uint64_t value) {
  return {"\x8a\x08" + LittleEndian(value, 8)};
}

Pickled Text(std::string_view text) {
  return {"X" + LittleEndian(text.size(), 4) + std::string(text)};
}

Pickled Dict(
    std::initializer_list<std::pair<std::string_view, Pickled>> items) {
  Pickled dict = {"}("};
  for (const auto& [key, value] : items) {
    dict.code.append(Text(key).code).append(value.code);
  }
  dict.code += 'u';
  return dict;
}

Pickled List(const std::vector<Pickled>& items) {
  // The viewer passes each batch as the arguments of one JavaScript call.
  constexpr size_t kBatch = 1000;
  Pickled list = {"]"};
  for (size_t i = 0; i < items.size(); ++i) {
    if (i % kBatch == 0) list.code += '(';
    list.code += items[i].code;
    if ((i + 1) % kBatch == 0 || i + 1 == items.size()) list.code += 'e';
  }
  return list;
}

std::string_view NameOf(Snapshot::State state) {
  if (state == Snapshot::State::kLive) return "active_allocated";
  return state == Snapshot::State::kPending ? "active_pending_free"
                                            : "inactive";
}

// The viewer ties each segment to a stream. Ours serve all, so they say 0.
Pickled Pickle(const Snapshot::Segment& segment) {
  size_t live = 0;
  size_t active = 0;
  size_t requested = 0;
  std::vector<Pickled> blocks;
  for (const Snapshot::Block& block : segment.blocks) {
    if (block.state == Snapshot::State::kLive) live += block.bytes;
    if (block.state != Snapshot::State::kFree) active += block.bytes;
    requested += block.requested_bytes;
    blocks.push_back(Dict({{"address", Integer(block.address)},
                           {"size", Integer(block.bytes)},
                           {"requested_size", Integer(block.requested_bytes)},
                           {"state", Text(NameOf(block.state))},
                           {"frames", List({})}}));
  }
  return Dict({{"device", Integer(0)},
               {"address", Integer(segment.address)},
               {"total_size", Integer(segment.bytes)},
               {"stream", Integer(0)},
               {"segment_type", Text("large")},
               {"segment_pool_id", List({Integer(0), Integer(0)})},
               {"allocated_size", Integer(live)},
               {"active_size", Integer(active)},
               {"requested_size", Integer(requested)},
               {"frames", List({})},
               {"blocks", List(blocks)}});
}

Pickled Pickle(const TraceEvent& event, std::string_view action) {
  return Dict({{"action", Text(action)},
               {"addr", Integer(event.address)},
               {"size", Integer(event.bytes)},
               {"stream", Integer(event.stream_id)},
               {"time_us", Integer(event.microseconds)},
               {"frames", List({})}});
}

}  // namespace

std::vector<Snapshot::Segment> Snapshot::Arrange(std::vector<Segment> runs,
                                                 std::vector<Block> taken) {
  std::ranges::sort(taken, {}, &Block::address);
  auto next = taken.begin();
  for (Segment& segment : runs) {
    uintptr_t filled = segment.address;
    const auto fill_to = [&](uintptr_t end) {
      if (filled < end) {
        segment.blocks.push_back({filled, end - filled, 0, State::kFree});
      }
    };
    for (;
         next != taken.end() && next->address < segment.address + segment.bytes;
         ++next) {
      fill_to(next->address);
      segment.blocks.push_back(*next);
      filled = next->address + next->bytes;
    }
    fill_to(segment.address + segment.bytes);
  }
  return runs;
}

std::string Snapshot::ToPickle() const {
  std::vector<Pickled> pickled_segments;
  pickled_segments.reserve(segments.size());
  for (const Segment& segment : segments) {
    pickled_segments.push_back(Pickle(segment));
  }
  std::vector<Pickled> entries;
  for (const TraceEvent& event : trace.events) {
    if (event.bytes == 0) continue;  // It has no address to tell it by.
    entries.push_back(
        Pickle(event, event.is_free ? "free_requested" : "alloc"));
    if (event.is_free) entries.push_back(Pickle(event, "free_completed"));
  }
  return "\x80\x02" +
         Dict({{"segments", List(pickled_segments)},
               {"device_traces", List({List(entries)})}})
             .code +
         ".";
}

}  // namespace tandem::allocator
