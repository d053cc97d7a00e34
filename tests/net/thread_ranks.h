// Runs the creation of connections and transports with threads as the ranks.

#ifndef TANDEM_TESTS_NET_THREAD_RANKS_H_
#define TANDEM_TESTS_NET_THREAD_RANKS_H_

#include <barrier>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "tandem/c10d/backend.h"
#include "tandem/c10d/store/memory_store.h"

namespace tandem::test {

// How long a test waits for something that must happen.
inline constexpr absl::Duration kHangTimeout = absl::Seconds(30);

// Gives each of several threads the BackendContext of one rank.
class ThreadRanks {
 public:
  explicit ThreadRanks(int size) : values_(size), barrier_(size) {
    for (int rank = 0; rank < size; ++rank) {
      members_.push_back(c10d::Member::ThisProcess(rank));
    }
  }

  // Calls `create` for each rank on a thread of its own, and waits for all.
  void Run(const std::function<void(c10d::BackendContext&)>& create) {
    std::vector<std::jthread> threads;
    threads.reserve(members_.size());
    for (int rank = 0; rank < std::ssize(members_); ++rank) {
      threads.emplace_back([&, rank] {
        Context context(*this, rank);
        create(context);
      });
    }
  }

  // Is called on rank 0 in each Exchange, once all have arrived and before any
  // goes on. It may change the values.
  std::function<void(std::vector<std::string>&)> on_exchange;

 private:
  class Context final : public c10d::BackendContext {
   public:
    Context(ThreadRanks& all, int rank) : all_(all), rank_(rank) {}

    int rank() const override { return rank_; }
    int size() const override { return static_cast<int>(all_.members_.size()); }
    absl::StatusOr<absl::Span<const c10d::Member>> members() override {
      return all_.members_;
    }
    Deadline deadline() const override { return Deadline::After(kHangTimeout); }
    absl::StatusOr<std::vector<std::string>> Exchange(
        std::string_view value) override {
      all_.values_[rank_] = value;
      all_.barrier_.arrive_and_wait();
      if (rank_ == 0 && all_.on_exchange) all_.on_exchange(all_.values_);
      all_.barrier_.arrive_and_wait();
      std::vector<std::string> values = all_.values_;
      all_.barrier_.arrive_and_wait();
      return values;
    }
    std::shared_ptr<c10d::Store> store() const override { return all_.store_; }
    std::optional<std::string> store_host() const override {
      return std::nullopt;
    }

   private:
    ThreadRanks& all_;
    const int rank_;
  };

  std::vector<c10d::Member> members_;
  const std::shared_ptr<c10d::Store> store_ =
      std::make_shared<c10d::MemoryStore>();
  std::vector<std::string> values_;
  std::barrier<> barrier_;
};

}  // namespace tandem::test

#endif  // TANDEM_TESTS_NET_THREAD_RANKS_H_
