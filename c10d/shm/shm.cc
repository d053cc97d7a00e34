#include "tandem/c10d/shm/shm.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/allocator/backing/host_backing.h"
#include "tandem/allocator/backing/on_demand_backing.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/c10d/shm/algorithms/chunked_allreduce.h"
#include "tandem/c10d/shm/algorithms/direct_collective.h"
#include "tandem/c10d/shm/channel/channel.h"
#include "tandem/c10d/shm/channel/mesh.h"
#include "tandem/c10d/shm/channel/pools.h"
#include "tandem/c10d/shm/channel/rings.h"
#include "tandem/core/os/limits.h"
#include "tandem/core/os/memory.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using allocator::SharedBacking;

// Returns every rank's pool as this process maps it, by rank. `own` is the pool
// of this rank, which is `rank`.
std::vector<absl::Span<std::byte>> PoolsOf(const shm::Mesh& mesh, int rank,
                                           const SharedBacking& own) {
  std::vector<absl::Span<std::byte>> pools;
  pools.reserve(mesh.peers.size());
  for (const shm::Mesh::Peer& peer : mesh.peers) {
    pools.push_back(peer.pool.mapped());
  }
  pools[rank] = {own.layout().base, own.layout().capacity};
  return pools;
}

// The shm backend. It has no thread or lock, and passes each operation to one
// of three state machines over the memory that all ranks share:
//
//   a large allreduce        ChunkedAllReduce, on the Channel
//   the other collectives    DirectCollective, on the same Channel
//   sends and receives       MessageMatcher, on the Rings
//
// A peer reports a failure or a close through the Channel. A peer's death shows
// as a hang-up on its socket in the Mesh.
//
// The group makes one call at a time: see Backend.
class Shm final : public Backend {
 public:
  Shm(int rank, absl::Span<const Member> members, shm::Mesh mesh,
      std::shared_ptr<SharedBacking> pool, Allocator allocator)
      : members_(members.begin(), members.end()),
        mesh_(std::move(mesh)),
        pool_(std::move(pool)),
        allocator_(std::move(allocator)),
        channel_(mesh_.common.data(), rank, static_cast<int>(members.size())),
        pools_(rank, PoolsOf(mesh_, rank, *pool_),
               [this](int peer, size_t bytes) { return MapPool(peer, bytes); }),
        chunked_allreduce_(channel_, pools_),
        direct_collective_(channel_, pools_),
        rings_(
            mesh_.common.data() + shm::Channel::MemoryBytes(channel_.ranks()),
            channel_, pools_),
        matcher_(rings_, rank, channel_.ranks()) {
    PreferLocalNumaNode(channel_.own_slots());
    PreferLocalNumaNode(rings_.incoming_buffers());
  }

  std::string_view name() const override { return "shm"; }
  Allocator allocator() const override { return allocator_; }
  EventCount& doorbell() override { return channel_.event_count(); }

  void Begin(Operation& operation) override {
    if (!IsCollective(operation.kind())) return matcher_.Begin(operation);
    in_collective_ = true;
    if (shm::ChunkedAllReduce::Suits(operation)) {
      return chunked_allreduce_.Begin(operation);
    }
    direct_collective_.Begin(operation);
  }

  absl::StatusOr<Progress> Advance(Operation& operation) override {
    if (!IsCollective(operation.kind())) {
      TANDEM_RETURN_IF_ERROR(rings_.status());
      return matcher_.Advance(operation);
    }
    absl::StatusOr<Progress> progress = shm::ChunkedAllReduce::Suits(operation)
                                            ? chunked_allreduce_.Advance()
                                            : direct_collective_.Advance();
    if (progress.ok() && *progress == Progress::kDone) in_collective_ = false;
    return progress;
  }

  bool IsCheapToPoll() const override { return true; }

  bool AreTransfersQuiet() override { return matcher_.AreTransfersQuiet(); }

  bool ReportFinishedTo(std::vector<const Operation*>& finished) override {
    matcher_.ReportFinishedTo(finished);
    return true;
  }

  bool HasLeft(int rank) const override {
    return channel_.HasClosed(rank) || HasHungUp(mesh_.peers[rank].socket);
  }

  absl::Status CheckPeers() override {
    absl::Status departure = CheckForDepartedPeers();
    // Read the failure last. A peer that left because of a failure reported it
    // before leaving, and that cause is the better error.
    TANDEM_RETURN_IF_ERROR(channel_.failure());
    return departure;
  }

  // Blames the peers that are stopped, as by SIGSTOP, if there are any: a peer
  // that is merely behind may itself be waiting for one of those.
  absl::Status BlameStragglers(const Operation& operation) override {
    std::vector<absl::Status> stopped;
    std::vector<absl::Status> behind;
    for (int rank = 0; rank < channel_.ranks(); ++rank) {
      if (channel_.HasClosed(rank)) continue;
      const Member& peer = members_[rank];
      if (members_[channel_.rank()].SeesStopped(peer)) {
        stopped.push_back(peer.Absent("is stopped", channel_.LastSeen(rank)));
      } else if (in_collective_ && !channel_.HasPosted(rank)) {
        behind.push_back(
            peer.Absent("did not arrive", channel_.LastSeen(rank)));
      }
    }
    if (!stopped.empty()) return JoinFaults(stopped);
    if (!IsCollective(operation.kind())) {
      return operation.BlameAwaitedPeers(members_);
    }
    return behind.empty() ? DeadlineExceeded("the ranks arrived too late")
                          : JoinFaults(behind);
  }

  void Fail(const absl::Status& cause) override {
    channel_.ReportFailure(cause);
    // A peer may still be reducing into this rank's tensor. Replace those pages
    // with private memory, so that its writes cannot reach the tensor once the
    // operation has failed.
    const shm::Extent open = chunked_allreduce_.pages_open_to_peers();
    // Detach fails only at the kernel's limit on mappings, and there is no
    // fallback.
    pool_->Detach(open.begin, open.size()).IgnoreError();
  }

  void Close() override { channel_.MarkClosed(); }

 private:
  // Maps at least the first `bytes` of the pool of `peer`, and returns the
  // mapping. An error names this rank, since all ranks will report it.
  absl::StatusOr<absl::Span<std::byte>> MapPool(int peer, size_t bytes) {
    shm::PeerPool& pool = mesh_.peers[peer].pool;
    TANDEM_RETURN_IF_ERROR(
        Annotate(pool.GrowTo(bytes), members_[channel_.rank()].Describe()));
    return pool.mapped();
  }

  // Returns an error if a peer has died, or has closed the group although an
  // operation in progress needs it. A death takes precedence, since it may be
  // why other peers closed.
  absl::Status CheckForDepartedPeers() const {
    std::optional<int> closed_too_soon;
    for (int rank = 0; rank < channel_.ranks(); ++rank) {
      if (rank == channel_.rank()) continue;
      // Check the socket before the closed flag. A peer sets the flag and then
      // hangs up, so the other order could mistake a close for a death.
      const bool hung_up = HasHungUp(mesh_.peers[rank].socket);
      if (!channel_.HasClosed(rank)) {
        if (hung_up) return members_[rank].Died();
      } else if (in_collective_ && !closed_too_soon &&
                 !channel_.HasPosted(rank)) {
        closed_too_soon = rank;
      }
    }
    if (channel_.HasFailed()) {
      // The matcher's transfers may have been destroyed since the failure.
      return absl::OkStatus();
    }
    if (!closed_too_soon) closed_too_soon = matcher_.FindLostPeer();
    return closed_too_soon ? members_[*closed_too_soon].ClosedTooSoon()
                           : absl::OkStatus();
  }

  const std::vector<Member> members_;
  shm::Mesh mesh_;
  // The shared memory from which allocator_ allocates.
  const std::shared_ptr<SharedBacking> pool_;
  const Allocator allocator_;
  shm::Channel channel_;
  shm::Pools pools_;
  shm::ChunkedAllReduce chunked_allreduce_;
  shm::DirectCollective direct_collective_;
  shm::Rings rings_;
  MessageMatcher matcher_;
  // Whether a collective has begun and is not yet done.
  bool in_collective_ = false;
};

// Creates this rank's pool and allocator, and connects to the other ranks.
// Returns Unimplemented unless all ranks are on one host.
absl::StatusOr<std::unique_ptr<Backend>> CreateShm(const ShmOptions& options,
                                                   BackendContext& context) {
  TANDEM_ASSIGN_OR_RETURN(const absl::Span<const Member> members,
                          context.members());
  for (const Member& member : members) {
    if (!member.IsLocalTo(members[0])) {
      return Unimplemented(
          "the shm backend needs all ranks on one host, and %s is not on that "
          "of %s",
          member.Describe(), members[0].Describe());
    }
  }
  // A socket for each peer, the pool, and while connecting, the common memory
  // and a connector with no TCP listener.
  TANDEM_RETURN_IF_ERROR(CheckDescriptorsAvailable(
      members.size() + 5,
      absl::StrFormat("a shm group of %d ranks", members.size())));
  const size_t max_pool_bytes = std::min(
      {UsableMemoryBytes(), MaxFileBytes(), allocator::HostAddressBudget()});
  const size_t pool_bytes = options.pool_bytes.value_or(
      std::max<size_t>(RoundDown(max_pool_bytes, allocator::kHostPageSize), 1));
  TANDEM_ASSIGN_OR_RETURN(std::shared_ptr<SharedBacking> pool,
                          SharedBacking::Create(pool_bytes));
  // Align blocks to a page, so that an allreduce has no leading edge to stage:
  // see ChunkedAllReduce::WholePages. Results that are computed from a pooled
  // tensor go to the heap, where they do not stay cached as shared memory.
  TANDEM_ASSIGN_OR_RETURN(
      const Allocator allocator,
      allocator::CachingAllocator::Create(
          Device::Cpu(), {.backing = pool,
                          .alignment = 4096,
                          .allocator_for_results = Allocator()}));
  const size_t common_bytes = shm::Channel::MemoryBytes(context.size()) +
                              shm::Rings::MemoryBytes(context.size());
  TANDEM_ASSIGN_OR_RETURN(shm::Mesh mesh,
                          shm::ConnectMesh(context, common_bytes, pool->fd()));
  return std::make_unique<Shm>(context.rank(), members, std::move(mesh),
                               std::move(pool), allocator);
}

}  // namespace

BackendFactory ShmBackend(ShmOptions options) {
  return [options](BackendContext& context) {
    return CreateShm(options, context);
  };
}

}  // namespace tandem::c10d
