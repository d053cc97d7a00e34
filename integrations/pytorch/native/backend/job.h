// Creates the successive default groups of a job that heals, for
// tandem/torch/_job.py. Each function returns a backend that is ready to use,
// which that module then hands to PyTorch. Call them without the GIL. Times and
// sizes must be positive, since the C ABI takes a zero for the default.

#ifndef TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_JOB_H_
#define TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_JOB_H_

#include <chrono>

#include "tandem/integrations/pytorch/native/backend/backend.h"

namespace tandem::pytorch {

// Creates the job's first group from the launcher's variables, or joins the
// running job. Ctrl-C ends the wait.
c10::intrusive_ptr<c10d::Backend> CreateJob(std::chrono::milliseconds timeout);

// These call tandem_group_regroup and tandem_group_grow on the group of
// `current`, which must have come from this file. Grow returns null if no
// process is waiting.
c10::intrusive_ptr<c10d::Backend> Regroup(const Backend& current,
                                          std::chrono::milliseconds patience,
                                          int min_size);
c10::intrusive_ptr<c10d::Backend> Grow(const Backend& current,
                                       std::chrono::milliseconds patience,
                                       int min_size, int max_size);

}  // namespace tandem::pytorch

#endif  // TANDEM_INTEGRATIONS_PYTORCH_NATIVE_BACKEND_JOB_H_
