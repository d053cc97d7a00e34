// Lets a program find out whether it runs under a launcher.

#ifndef TANDEM_C10D_LAUNCHER_ENVIRONMENT_H_
#define TANDEM_C10D_LAUNCHER_ENVIRONMENT_H_

namespace tandem::c10d {

// Returns whether a launcher started this process as one rank of a job, judging
// by the environment variables of Launch, torchrun, Open MPI, MPICH and Slurm.
bool StartedByLauncher();

// Returns whether the launcher starts a replacement when a rank is lost, so
// that it makes sense to wait for one. See LaunchOptions::replace.
bool LauncherReplacesRanks();

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_LAUNCHER_ENVIRONMENT_H_
