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

// Keeps the records of a group's most recently finished operations in a
// circular buffer, so that recording one allocates nothing.
//
// Thread-compatible: the scheduler uses it under its lock.
class FlightRecorder {
 public:
  // Returns the record for the caller to fill in with the operation that has
  // just finished. Once the buffer is full, it replaces the oldest.
  OperationRecord& Next() { return records_[count_++ % records_.size()]; }

  // Returns a copy of the records, oldest first.
  std::vector<OperationRecord> Read() const {
    std::vector<OperationRecord> records;
    records.reserve(records_.size());
    for (uint64_t i = count_ - std::min(count_, records_.size()); i < count_;
         ++i) {
      records.push_back(records_[i % records_.size()]);
    }
    return records;
  }

 private:
  std::array<OperationRecord, FlightRecord::kLength> records_;
  uint64_t count_ = 0;  // How many times Next has been called.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_FLIGHT_RECORD_FLIGHT_RECORDER_H_
