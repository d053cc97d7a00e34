// Values that stay on their owner.

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;

// It has no codec, and opens the latch of its name when it is freed.
struct Witness {
  ~Witness() { latches.Open(name); }

  Latches latches;
  std::string name;
};
using Watched = rpc::Remote<std::unique_ptr<Witness>>;

void References(Worker& worker) {
  const rpc::Client client = worker.agent();
  const auto shelf = std::make_shared<std::vector<Watched>>();
  worker.Register(
      "make", [client, latches = worker.latches()](const std::string& name) {
        return client.Keep(std::make_unique<Witness>(latches, name));
      });
  worker.Register("name",
                  [](const Watched& watched) -> absl::StatusOr<std::string> {
    TANDEM_ASSIGN_OR_RETURN(const auto witness, watched.Local());
                    return (*witness)->name;
                  });
  worker.Register(
      "shelve", [shelf](const Watched& watched) { shelf->push_back(watched); });
  worker.Register("take", [shelf] { return std::exchange(*shelf, {}); });
  // Each hop lets go before the next has heard of it.
  worker.Register(
      "pass on", [client](const Watched& watched, std::vector<int> route) {
        if (route.empty()) {
          return client.Call<std::string>(watched.owner(), "name", watched);
        }
        const int next = route.back();
        route.pop_back();
        return client.Call<std::string>(next, "pass on", watched, route);
      });
  worker.Register(
      "text", [client](const std::string& text) { return client.Keep(text); });
  worker.Register("fetch", [](const rpc::Remote<std::string>& text) {
    return text.Fetch();
  });
}

TEST(ReferencesTest, AnyHolderFetchesButOnlyTheOwnerHasTheValue) {
  const Job job = StartJob<References>({.size = 3});
  ASSERT_OK_AND_ASSIGN(
      const auto text,
      job->Call<rpc::Remote<std::string>>(1, "text", "abc").Wait());
  EXPECT_EQ(text.owner(), 1);
  EXPECT_THAT(text.Fetch().Wait(), IsOkAndHolds("abc"));
  EXPECT_THAT(text.Local(),
              FailsWith(StatusCode::kFailedPrecondition, "rank 1"));
  for (const int holder : {0, 1, 2}) {
    EXPECT_THAT(job->Call<std::string>(holder, "fetch", text).Wait(),
                IsOkAndHolds("abc"));
  }
  EXPECT_THAT(
      job->Call<std::string>(1, "fetch", job->Keep(std::string("own"))).Wait(),
      IsOkAndHolds("own"));
  EXPECT_THAT(
      job->Call<std::string>(1, "fetch", rpc::Remote<std::string>()).Wait(),
      FailsWith(StatusCode::kInvalidArgument, "refers to nothing"));
}

TEST(ReferencesTest, AValueLivesUntilItsLastHolderLetsGo) {
  const Job job = StartJob<References>({.size = 3});
  ASSERT_OK(job->Call(2, "shelve",
                      job->Call<Watched>(1, "make", "value").Wait().value())
                .Wait());
  {
    ASSERT_OK_AND_ASSIGN(const auto taken,
                         job->Call<std::vector<Watched>>(2, "take").Wait());
    EXPECT_THAT(job->Call<std::string>(1, "name", taken[0]).Wait(),
                IsOkAndHolds("value"));
    EXPECT_FALSE(job.IsOpen("value"));
  }
  EXPECT_OK(job.Await("value"));
}

TEST(ReferencesTest, ValuesSurviveRandomRoutesAndAreThenFreed) {
  constexpr int kValues = 100;
  const Job job = StartJob<References>({.size = 4});
  std::mt19937 random(1);
  const auto any_worker = [&] { return static_cast<int>(random() % 4); };
  std::vector<Future<std::string>> names;
  for (int i = 0; i < kValues; ++i) {
    const Watched watched =
        job->Call<Watched>(any_worker(), "make", std::to_string(i))
            .Wait()
            .value();
    const std::vector<int> route = {any_worker(), any_worker(), any_worker()};
    names.push_back(
        job->Call<std::string>(any_worker(), "pass on", watched, route));
  }
  for (int i = 0; i < kValues; ++i) {
    EXPECT_THAT(names[i].Wait(), IsOkAndHolds(std::to_string(i)));
    ASSERT_OK(job.Await(std::to_string(i)));
  }
}

TEST(ReferencesTest, AFailedCallLetsGoOfItsArguments) {
  const Job job = StartJob<References>({.size = 3});
  EXPECT_FALSE(job->Call(2, "nothing",
                         job->Call<Watched>(1, "make", "value").Wait().value())
                   .Wait()
                   .ok());
  EXPECT_OK(job.Await("value"));
}

TEST(ReferencesTest, AHoldersDeathLetsGo) {
  Job job = StartJob<References>({.size = 3});
  const Watched shared = job->Call<Watched>(1, "make", "shared").Wait().value();
  ASSERT_OK(job->Call(2, "shelve", shared).Wait());
  ASSERT_OK(job->Call(2, "shelve",
                      job->Call<Watched>(1, "make", "sole").Wait().value())
                .Wait());
  job.Kill(2);
  EXPECT_OK(job.Await("sole"));
  EXPECT_THAT(job->Call<std::string>(1, "name", shared).Wait(),
              IsOkAndHolds("shared"));
}

TEST(ReferencesTest, FetchingNamesAnOwnerThatDied) {
  Job job = StartJob<References>();
  ASSERT_OK_AND_ASSIGN(
      const auto text,
      job->Call<rpc::Remote<std::string>>(1, "text", "abc").Wait());
  job.Kill(1);
  EXPECT_THAT(text.Fetch().Wait(),
              FailsWith(StatusCode::kUnavailable, "worker1.* died"));
}

}  // namespace
}  // namespace tandem::test
