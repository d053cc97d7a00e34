// What the launcher's tests share.

#ifndef TANDEM_TESTS_PROGRAMS_LAUNCH_SUPPORT_H_
#define TANDEM_TESTS_PROGRAMS_LAUNCH_SUPPORT_H_

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "tandem/c10d/store/tcp_store.h"
#include "tandem/tests/harness/matchers.h"
#include "tandem/tests/harness/process/command.h"
#include "tandem/tests/harness/ranks.h"

namespace tandem::test {

inline constexpr char kLaunch[] = "tools/launch/launch";

// Returns the command that runs the launcher with `flags`, and the shell script
// `script` as each rank. There are two ranks by default.
inline std::vector<std::string> LaunchCommand(
    const std::string& script, std::vector<std::string> flags = {}) {
  flags.insert(flags.begin(), kLaunch);
  flags.insert(flags.end(), {"--", "sh", "-c", script});
  return flags;
}

// Returns `command` with the words of `wrapper` before it.
inline std::vector<std::string> Under(std::vector<std::string> wrapper,
                                      const std::vector<std::string>& command) {
  wrapper.insert(wrapper.end(), command.begin(), command.end());
  return wrapper;
}

// A named pipe that serves as a latch for a shell script.
class Fifo {
 public:
  explicit Fifo(const std::string& name)
      : path_(
            absl::StrFormat("%s/%s.%d", ::testing::TempDir(), name, getpid())) {
    EXPECT_EQ(mkfifo(path_.c_str(), 0600), 0);
  }
  ~Fifo() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

  // Returns a shell command that blocks until Release is called.
  std::string Await() const { return "read line <" + path_ + "; "; }

  // Lets one Await return, whether or not it has begun.
  void Release() {
    if (!fd_.is_open()) fd_ = Fd(open(path_.c_str(), O_RDWR | O_CLOEXEC));
    EXPECT_OK(WriteAll(fd_.get(), "\n"));
  }

 private:
  std::string path_;
  Fd fd_;
};

// A script for ranks that a test controls through Worker. Each prints "up N",
// where N counts the processes that its launcher has started, from 0. Its
// `sleep` dies with it, so that a launcher which is killed leaves nothing.
inline constexpr char kWorker[] = R"(
    trap 'exit 0' USR1; trap 'echo giving up; exit 3' USR2
    setpriv --pdeathsig KILL sleep infinity &
    n=${TANDEM_MEMBER_KEY##*/}
    echo up ${n:-$LOCAL_RANK}; wait)";

// One process that runs kWorker.
class Worker {
 public:
  // Waits until `launcher` has started its process number `serial`. Throws if
  // it does not, which fails the test.
  Worker(Command& launcher, int serial) {
    const std::string number = std::to_string(serial);
    EXPECT_TRUE(launcher.ReadUntil("] up " + number + "\n"));
    for (auto& [pid, exit] : launcher.Children()) {
      pid_ = pid;
      exit_ = std::move(exit);
      environment_.clear();
      std::ifstream file(absl::StrFormat("/proc/%d/environ", pid));
      for (std::string entry; std::getline(file, entry, '\0');) {
        const size_t equals = entry.find('=');
        environment_[entry.substr(0, equals)] = entry.substr(equals + 1);
      }
      if (key().empty() ? Variables({"LOCAL_RANK"}) == number
                        : key().ends_with("/" + number)) {
        return;
      }
    }
    throw std::runtime_error("the launcher has no process " + number);
  }

  std::string key() const { return Variables({"TANDEM_MEMBER_KEY"}); }
  bool joins() const { return Variables({"TANDEM_JOIN"}) == "1"; }

  // Returns the values of the environment variables `names`, between spaces.
  std::string Variables(const std::vector<std::string>& names) const {
    std::string text;
    for (const std::string& name : names) {
      if (&name != &names.front()) text += " ";
      if (environment_.contains(name)) text += environment_.at(name);
    }
    return text;
  }

  std::shared_ptr<c10d::TcpStore> ConnectToStore() const {
    return c10d::TcpStore::Connect(Variables({"MASTER_ADDR"}),
                                   std::stoi(Variables({"MASTER_PORT"})))
        .value();
  }

  // Sets the member key, as a process does when its group forms.
  void BecomeMember() const { EXPECT_OK(ConnectToStore()->Set(key(), "1")); }

  // Changes the member key, as the job does when it regroups without this
  // process.
  void LeaveOut() const { EXPECT_OK(ConnectToStore()->Set(key(), "out")); }

  // Each ends the process, and waits for that: with code 0, with code 3, or by
  // SIGKILL.
  void Succeed() const { End(SIGUSR1); }
  void Fail() const { End(SIGUSR2); }
  void Kill() const { End(SIGKILL); }

  void AwaitExit() const {
    EXPECT_OK(AwaitReady(exit_.get(), POLLIN, Deadline::After(kPatience)));
  }

 private:
  void End(int signal) const {
    kill(pid_, signal);
    AwaitExit();
  }

  pid_t pid_ = 0;
  Fd exit_;  // A pidfd.
  std::map<std::string, std::string> environment_;
};

// Blocks until `key` is not in `store`, which offers no call that waits for it.
inline void AwaitDeletion(c10d::Store& store, const std::string& key) {
  const Deadline deadline = Deadline::After(kPatience);
  while (store.Check({key}).value()) {
    ASSERT_FALSE(deadline.Expired()) << key;
    absl::SleepFor(absl::Milliseconds(1));
  }
}

}  // namespace tandem::test

#endif  // TANDEM_TESTS_PROGRAMS_LAUNCH_SUPPORT_H_
