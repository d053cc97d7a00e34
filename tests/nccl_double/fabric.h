#ifndef TANDEM_TESTS_NCCL_DOUBLE_FABRIC_H_
#define TANDEM_TESTS_NCCL_DOUBLE_FABRIC_H_

#include <atomic>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace tandem::nccl_double {

struct Message {
  int peer;
  std::span<std::byte> bytes;
};

// Plain streams of bytes between the processes of one communicator. Like
// NCCL's, they check nothing, and a dead peer only makes them wait.
//
// Thread-compatible, but for Abort.
class Fabric {
 public:
  Fabric(std::string id, int rank, int ranks)
      : id_(std::move(id)), rank_(rank), sockets_(ranks, -1) {}
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric();

  // These return false if they were aborted.
  bool Connect();
  bool Move(std::vector<Message> sends, std::vector<Message> receives);

  void Abort() { aborted_.store(true); }
  bool aborted() const { return aborted_.load(); }

 private:
  const std::string id_;
  const int rank_;
  std::vector<int> sockets_;  // By rank.
  std::atomic<bool> aborted_ = false;
};

}  // namespace tandem::nccl_double

#endif  // TANDEM_TESTS_NCCL_DOUBLE_FABRIC_H_
