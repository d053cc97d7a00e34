// Implements Trace::ToCsv of allocator/trace.h.

#include "tandem/allocator/trace.h"

#include "absl/strings/str_cat.h"

namespace tandem::allocator {

std::string Trace::ToCsv() const {
  std::string csv = "op,id,bytes,stream\n";
  if (dropped_events > 0) {
    csv = absl::StrCat("Incomplete: the last ", dropped_events,
                       " events were dropped\n", csv);
  }
  for (const TraceEvent& event : events) {
    absl::StrAppend(&csv, event.is_free ? "free," : "alloc,", event.id, ",",
                    event.is_free ? 0 : event.bytes, ",", event.stream_id,
                    "\n");
  }
  return csv;
}

}  // namespace tandem::allocator
