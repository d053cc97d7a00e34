// Implements Snapshot::ToPickle of allocator/snapshot.h, with a writer for the
// small part of Python's pickle format (protocol 2) that it needs. The keys and
// values are those of torch.cuda.memory._snapshot().

#include "tandem/allocator/snapshot.h"

#include <initializer_list>
#include <string_view>
#include <utility>

namespace tandem::allocator {
namespace {

// One Python value, as the pickle opcodes that push it onto the unpickler's
// stack. The comments below use the opcodes' names from Python's pickletools.
struct Pickled {
  std::string code;
};

// Returns the lowest `bytes` bytes of `value`, the least significant first.
std::string LittleEndian(uint64_t value, int bytes) {
  std::string encoded;
  for (int i = 0; i < bytes; ++i) {
    encoded += static_cast<char>(value >> (8 * i));
  }
  return encoded;
}

// Pickles an int: LONG1, with a length of 8.
Pickled Integer(uint64_t value) {
  return {"\x8a\x08" + LittleEndian(value, 8)};
}

// Pickles a str: BINUNICODE.
Pickled Text(std::string_view text) {
  return {"X" + LittleEndian(text.size(), 4) + std::string(text)};
}

// Pickles a dict with str keys: EMPTY_DICT, MARK, the items, SETITEMS.
Pickled Dict(
    std::initializer_list<std::pair<std::string_view, Pickled>> items) {
  Pickled dict = {"}("};
  for (const auto& [key, value] : items) {
    dict.code.append(Text(key).code).append(value.code);
  }
  dict.code += 'u';
  return dict;
}

// Pickles a list: EMPTY_LIST, and for each batch MARK, the items, APPENDS.
Pickled List(const std::vector<Pickled>& items) {
  // Keep batches short: the viewer passes each as the arguments of one
  // JavaScript call.
  constexpr size_t kBatch = 1000;
  Pickled list = {"]"};
  for (size_t i = 0; i < items.size(); ++i) {
    if (i % kBatch == 0) list.code += '(';
    list.code += items[i].code;
    if ((i + 1) % kBatch == 0 || i + 1 == items.size()) list.code += 'e';
  }
  return list;
}

// Returns PyTorch's name for a block's state.
std::string_view NameOf(Snapshot::State state) {
  if (state == Snapshot::State::kLive) return "active_allocated";
  return state == Snapshot::State::kPending ? "active_pending_free"
                                            : "inactive";
}

// Pickles a segment and its blocks. PyTorch ties each segment to one stream;
// Tandem's segments serve all streams, so they are shown on stream 0.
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

// Pickles one entry of a trace. `action` is PyTorch's name for the event.
Pickled Pickle(const TraceEvent& event, std::string_view action) {
  return Dict({{"action", Text(action)},
               {"addr", Integer(event.address)},
               {"size", Integer(event.bytes)},
               {"stream", Integer(event.stream_id)},
               {"time_us", Integer(event.microseconds)},
               {"frames", List({})}});
}

}  // namespace

std::string Snapshot::ToPickle() const {
  std::vector<Pickled> pickled_segments;
  pickled_segments.reserve(segments.size());
  for (const Segment& segment : segments) {
    pickled_segments.push_back(Pickle(segment));
  }
  std::vector<Pickled> entries;
  for (const TraceEvent& event : trace.events) {
    // The viewer identifies blocks by address, and an empty block has none.
    if (event.bytes == 0) continue;
    entries.push_back(
        Pickle(event, event.is_free ? "free_requested" : "alloc"));
    if (event.is_free) entries.push_back(Pickle(event, "free_completed"));
  }
  // PROTO 2, the value, STOP.
  return "\x80\x02" +
         Dict({{"segments", List(pickled_segments)},
               {"device_traces", List({List(entries)})}})
             .code +
         ".";
}

}  // namespace tandem::allocator
