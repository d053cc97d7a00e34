#include "tandem/c10d/shm/shm.h"

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "tandem/allocator/caching_allocator.h"
#include "tandem/allocator/host_backing.h"
#include "tandem/c10d/shm/channel.h"
#include "tandem/c10d/shm/collectives.h"
#include "tandem/c10d/shm/mesh.h"
#include "tandem/core/os/socket.h"
#include "tandem/core/status.h"

namespace tandem::c10d {
namespace {

using allocator::SharedBacking;

std::vector<absl::Span<std::byte>> PoolsOf(const shm::Mesh& mesh, int rank,
                                           const SharedBacking& own) {
  std::vector<absl::Span<std::byte>> pools;
  pools.reserve(mesh.peers.size());
  for (const shm::Mesh::Peer& peer : mesh.peers) {
    pools.emplace_back(peer.pool.data(), peer.pool.size());
  }
  pools[rank] = {own.layout().base, own.layout().capacity};
  return pools;
}

class Shm final : public Backend {
 public:
  Shm(const BackendContext& context, shm::Mesh mesh,
      std::shared_ptr<SharedBacking> pool, Allocator allocator)
      : members_(context.members().begin(), context.members().end()),
        mesh_(std::move(mesh)),
        pool_(std::move(pool)),
        allocator_(std::move(allocator)),
        channel_(mesh_.channel.data(), context.rank(),
                 static_cast<int>(members_.size())),
        collectives_(channel_, PoolsOf(mesh_, context.rank(), *pool_)) {}

  std::string_view name() const override { return "shm"; }
  Allocator allocator() const override { return allocator_; }
  Doorbell& doorbell() override { return channel_.doorbell(); }
  void Begin(const Operation& operation) override {
    collectives_.Begin(operation);
  }
  absl::StatusOr<Progress> Advance() override { return collectives_.Advance(); }

  absl::Status CheckPeers() override {
    absl::Status departure = FindDeparture();
    // Read last: a peer that left because of a failure reported it beforehand.
    TANDEM_RETURN_IF_ERROR(channel_.failure());
    return departure;
  }

  std::string DescribeStragglers() override {
    const uint64_t step = channel_.next_step() - 1;
    std::vector<std::string> stragglers;
    for (const Member& member : members_) {
      if (channel_.HasPosted(member.rank)) continue;
      // It has posted the step before, or this rank could not have gone on.
      const std::string last_seen =
          step == 0
              ? "has issued nothing"
              : "was last seen in " + channel_.message(member.rank, step - 1)
                                          .signature.Describe();
      stragglers.push_back(absl::StrFormat("%s did not arrive, and %s",
                                           member.Describe(), last_seen));
    }
    return absl::StrJoin(stragglers, "; ");
  }

  void Fail(const absl::Status& cause) override {
    channel_.ReportFailure(cause);
    const shm::Extent open = collectives_.pages_open_to_peers();
    // It can fail only at the limit on mappings, and there is no better course.
    pool_->Detach(open.begin, open.size()).IgnoreError();
  }

  void Close() override { channel_.MarkClosed(); }

 private:
  // A death explains more than a close, so it is looked for first.
  absl::Status FindDeparture() const {
    absl::Status closed;
    for (const Member& peer : members_) {
      if (peer.rank == channel_.rank()) continue;
      // In this order, since a rank that closes hangs up afterwards.
      const bool hung_up = HasHungUp(mesh_.peers[peer.rank].socket);
      if (channel_.HasClosed(peer.rank)) {
        if (closed.ok()) {
          closed = Unavailable("%s has closed the group", peer.Describe());
        }
      } else if (hung_up) {
        return Unavailable("%s died, or exited without closing the group",
                           peer.Describe());
      }
    }
    return channel_.HasClosed(channel_.rank()) ? absl::OkStatus() : closed;
  }

  const std::vector<Member> members_;
  const shm::Mesh mesh_;
  const std::shared_ptr<SharedBacking> pool_;
  const Allocator allocator_;
  shm::Channel channel_;
  shm::Collectives collectives_;
};

absl::StatusOr<std::unique_ptr<Backend>> CreateShm(const ShmOptions& options,
                                                   BackendContext& context) {
  const absl::Span<const Member> members = context.members();
  for (const Member& member : members) {
    if (!member.IsLocalTo(members[0])) {
      return Unimplemented(
          "the shm backend needs all ranks on one host, and %s is not on that "
          "of %s",
          member.Describe(), members[0].Describe());
    }
  }
  const size_t affordable = std::min({PhysicalMemoryBytes(), MaxFileBytes(),
                                      AddressBudget() / members.size()});
  const size_t pool_bytes = options.pool_bytes.value_or(
      std::max<size_t>(RoundDown(affordable, allocator::kHostPageSize), 1));
  TANDEM_ASSIGN_OR_RETURN(std::shared_ptr<SharedBacking> pool,
                          SharedBacking::Create(pool_bytes));
  // Blocks that start on a page leave less to stage: see
  // Collectives::WholePages.
  TANDEM_ASSIGN_OR_RETURN(
      const Allocator allocator,
      allocator::CachingAllocator::Create(
          Device::Cpu(), {.backing = pool, .alignment = 4096}));
  TANDEM_ASSIGN_OR_RETURN(shm::Mesh mesh,
                          shm::ConnectMesh(context, pool->fd()));
  return std::make_unique<Shm>(context, std::move(mesh), std::move(pool),
                               allocator);
}

}  // namespace

BackendFactory ShmBackend(ShmOptions options) {
  return [options](BackendContext& context) {
    return CreateShm(options, context);
  };
}

}  // namespace tandem::c10d
