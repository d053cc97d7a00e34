// The variables through which a launcher tells each process what it is.

#ifndef TANDEM_C10D_LAUNCHER_ENVIRONMENT_H_
#define TANDEM_C10D_LAUNCHER_ENVIRONMENT_H_

namespace tandem::c10d {

// Whether a launcher started this process as one rank of a job.
bool StartedByLauncher();

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCHER_ENVIRONMENT_H_
