#ifndef TANDEM_C10D_FLIGHT_RECORD_FLIGHT_RECORDER_H_
#define TANDEM_C10D_FLIGHT_RECORD_FLIGHT_RECORDER_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "tandem/c10d/flight_record.h"

namespace tandem::c10d {

// Keeps a group's last operations in a ring, with no allocation.
//
// Thread-compatible.
class FlightRecorder {
 public:
  // Where the next final operation is to be described.
  OperationRecord& Next() { return ring_[count_++ % ring_.size()]; }

  // Oldest first.
  std::vector<OperationRecord> Read() const {
    std::vector<OperationRecord> records;
    records.reserve(ring_.size());
    for (uint64_t i = count_ - std::min(count_, ring_.size()); i < count_;
         ++i) {
      records.push_back(ring_[i % ring_.size()]);
    }
    return records;
  }

 private:
  std::array<OperationRecord, FlightRecord::kLength> ring_;
  uint64_t count_ = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FLIGHT_RECORD_FLIGHT_RECORDER_H_
