#ifndef TANDEM_C10D_MATCHING_TRANSFER_REPORTER_H_
#define TANDEM_C10D_MATCHING_TRANSFER_REPORTER_H_

#include <vector>

#include "tandem/c10d/operation.h"

namespace tandem::c10d {

// A second base class for a host backend that can say which of its sends and
// receives have finished. The scheduler then advances just those, where it
// would otherwise ask about each pending operation in turn to find them.
//
// The backend's Advance of any unfinished send or receive must move all the
// pending ones, as MessageMatcher's does.
class TransferReporter {
 public:
  virtual ~TransferReporter() = default;

  // Makes Begin and Advance append to `finished` each operation whose last
  // transfer they finish. The caller must then still advance that operation. An
  // Advance that returns kDone need not append its own.
  //
  // Called at most once, before the first Begin. The caller may remove entries
  // between calls to the backend.
  virtual void ReportFinishedTo(std::vector<const Operation*>& finished) = 0;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_MATCHING_TRANSFER_REPORTER_H_
