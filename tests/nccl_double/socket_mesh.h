#ifndef TANDEM_TESTS_NCCL_DOUBLE_SOCKET_MESH_H_
#define TANDEM_TESTS_NCCL_DOUBLE_SOCKET_MESH_H_

#include <atomic>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace tandem::nccl_double {

// Bytes to send to the rank `peer`, or a buffer to fill from it.
struct Message {
  int peer;
  std::span<std::byte> bytes;
};

// Local sockets between every pair of ranks of one communicator. Like NCCL's
// connections they carry plain bytes and check nothing, and a dead peer makes
// the others wait until they abort.
//
// Thread-compatible, except that any thread may call Abort, aborted and
// has_lost_a_peer, and, once the mesh is connected, Cut.
class SocketMesh {
 public:
  // `id` is the same on all ranks, and prefixes the names of their sockets.
  SocketMesh(std::string id, int rank, int ranks)
      : id_(std::move(id)), rank_(rank), sockets_(ranks, -1) {}
  SocketMesh(const SocketMesh&) = delete;
  SocketMesh& operator=(const SocketMesh&) = delete;
  ~SocketMesh();

  // Blocks until this rank is connected to all the others. Returns false if the
  // mesh was aborted.
  bool Connect();

  // Blocks until all of `sends` and `receives` are complete. Different peers
  // advance together, and the messages of one peer in order. Returns false if
  // the mesh was aborted.
  bool SendAndReceive(std::vector<Message> sends,
                      std::vector<Message> receives);

  // Tells the peers that nothing more will be sent, and blocks until each has
  // done the same or is gone.
  void Disconnect();

  // Breaks every connection, as a fault of the network would.
  void Cut();

  // Returns whether SendAndReceive has needed a peer that is gone.
  bool has_lost_a_peer() const { return has_lost_a_peer_.load(); }

  // Makes the current and all later calls to Connect and SendAndReceive give
  // up.
  void Abort() { aborted_.store(true); }
  bool aborted() const { return aborted_.load(); }

 private:
  const std::string id_;
  const int rank_;
  // The socket to each rank; -1 for this rank and those not yet connected.
  std::vector<int> sockets_;
  std::atomic<bool> aborted_ = false;
  std::atomic<bool> has_lost_a_peer_ = false;
};

}  // namespace tandem::nccl_double

#endif  // TANDEM_TESTS_NCCL_DOUBLE_SOCKET_MESH_H_
