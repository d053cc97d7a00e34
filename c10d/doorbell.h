// The name that EventCount has in release 0.1.0. New code should include
// tandem/c10d/event_count.h.

#ifndef TANDEM_C10D_DOORBELL_H_
#define TANDEM_C10D_DOORBELL_H_

#include "tandem/c10d/event_count.h"

namespace tandem::c10d {

using Doorbell = EventCount;

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_DOORBELL_H_
