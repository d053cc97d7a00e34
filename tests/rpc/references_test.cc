// Tests Remote: fetching a value from its owner, and freeing it exactly when no
// worker refers to it any more.

#include <memory>
#include <random>
#include <string>
#include <vector>

#include "tests/rpc/support/job.h"

namespace tandem::test {
namespace {

using absl::StatusCode;

// A value that shows when it is freed, by opening the latch called `name`. It
// has no codec, so it cannot leave its owner.
struct Witness {
  ~Witness() { latches.Open(name); }

  Latches latches;
  std::string name;
};
using RemoteWitness = rpc::Remote<std::unique_ptr<Witness>>;

// Registers the functions of these tests:
//   make     creates a Witness on the callee, and returns a reference to it
//   name     returns the name of a Witness that the callee owns
//   store    keeps a reference on the callee
//   take     returns the stored references, and drops the callee's
//   pass on  passes a reference along a route, and then calls "name" with it
//   text     keeps a string on the callee, and returns a reference to it
//   fetch    fetches a string from its owner
void RegisterReferenceHandlers(Worker& worker) {
  const rpc::Client client = worker.agent();
  const auto stored = std::make_shared<std::vector<RemoteWitness>>();
  worker.Register(
      "make", [client, latches = worker.latches()](const std::string& name) {
        return client.Keep(std::make_unique<Witness>(latches, name));
      });
  worker.Register(
      "name", [](const RemoteWitness& remote) -> absl::StatusOr<std::string> {
    TANDEM_ASSIGN_OR_RETURN(const auto witness, remote.Local());
        return (*witness)->name;
      });
  worker.Register("store", [stored](const RemoteWitness& remote) {
    stored->push_back(remote);
  });
  worker.Register("take", [stored] { return std::exchange(*stored, {}); });
  // Each worker on the route drops its reference without waiting for the next
  // to receive it, which is the race that pinning must survive.
  worker.Register(
      "pass on", [client](const RemoteWitness& remote, std::vector<int> route) {
        if (route.empty()) {
          return client.Call<std::string>(remote.owner(), "name", remote);
        }
        const int next = route.back();
        route.pop_back();
        return client.Call<std::string>(next, "pass on", remote, route);
      });
  worker.Register(
      "text", [client](const std::string& text) { return client.Keep(text); });
  worker.Register("fetch", [](const rpc::Remote<std::string>& text) {
    return text.Fetch();
  });
}

TEST(ReferencesTest, AnyHolderFetchesButOnlyTheOwnerHasTheValue) {
  const Job job = StartJob<RegisterReferenceHandlers>({.size = 3});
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

TEST(ReferencesTest, AValueLivesUntilItsLastHolderReleasesIt) {
  const Job job = StartJob<RegisterReferenceHandlers>({.size = 3});
  ASSERT_OK(
      job->Call(2, "store",
                job->Call<RemoteWitness>(1, "make", "value").Wait().value())
          .Wait());
  {
    ASSERT_OK_AND_ASSIGN(
        const auto taken,
        job->Call<std::vector<RemoteWitness>>(2, "take").Wait());
    EXPECT_THAT(job->Call<std::string>(1, "name", taken[0]).Wait(),
                IsOkAndHolds("value"));
    EXPECT_FALSE(job.IsOpen("value"));
  }
  EXPECT_OK(job.Await("value"));
}

TEST(ReferencesTest, ValuesSurviveRandomRoutesAndAreThenFreed) {
  constexpr int kValues = 100;
  const Job job = StartJob<RegisterReferenceHandlers>({.size = 4});
  std::mt19937 random(1);
  const auto any_worker = [&] { return static_cast<int>(random() % 4); };
  std::vector<Future<std::string>> names;
  for (int i = 0; i < kValues; ++i) {
    const RemoteWitness remote =
        job->Call<RemoteWitness>(any_worker(), "make", std::to_string(i))
            .Wait()
            .value();
    const std::vector<int> route = {any_worker(), any_worker(), any_worker()};
    names.push_back(
        job->Call<std::string>(any_worker(), "pass on", remote, route));
  }
  for (int i = 0; i < kValues; ++i) {
    EXPECT_THAT(names[i].Wait(), IsOkAndHolds(std::to_string(i)));
    ASSERT_OK(job.Await(std::to_string(i)));
  }
}

TEST(ReferencesTest, AFailedCallReleasesItsArguments) {
  const Job job = StartJob<RegisterReferenceHandlers>({.size = 3});
  EXPECT_FALSE(
      job->Call(2, "nothing",
                job->Call<RemoteWitness>(1, "make", "value").Wait().value())
          .Wait()
          .ok());
  EXPECT_OK(job.Await("value"));
}

TEST(ReferencesTest, AHoldersDeathReleasesItsReferences) {
  Job job = StartJob<RegisterReferenceHandlers>({.size = 3});
  const RemoteWitness shared =
      job->Call<RemoteWitness>(1, "make", "shared").Wait().value();
  ASSERT_OK(job->Call(2, "store", shared).Wait());
  ASSERT_OK(
      job->Call(2, "store",
                job->Call<RemoteWitness>(1, "make", "sole").Wait().value())
          .Wait());
  job.Kill(2);
  EXPECT_OK(job.Await("sole"));
  EXPECT_THAT(job->Call<std::string>(1, "name", shared).Wait(),
              IsOkAndHolds("shared"));
}

TEST(ReferencesTest, AnOwnerHearsReportsOfADeathFromWorkersItHasNoLinkTo) {
  Job job = StartJob<RegisterReferenceHandlers>({.size = 10});
  ASSERT_OK(
      job->Call(2, "store",
                job->Call<RemoteWitness>(8, "make", "value").Wait().value())
          .Wait());
  job.Kill(2);
  EXPECT_OK(job.Await("value"));
}

TEST(ReferencesTest, FetchingNamesAnOwnerThatDied) {
  Job job = StartJob<RegisterReferenceHandlers>();
  ASSERT_OK_AND_ASSIGN(
      const auto text,
      job->Call<rpc::Remote<std::string>>(1, "text", "abc").Wait());
  job.Kill(1);
  EXPECT_THAT(text.Fetch().Wait(),
              FailsWith(StatusCode::kUnavailable, "worker1.* died"));
}

}  // namespace
}  // namespace tandem::test
