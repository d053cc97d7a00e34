// Uses what //c10d/rpc and //autograd/distributed declared in release 0.1.0, on
// one agent that calls itself.

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tandem/autograd/distributed/context.h"
#include "tandem/autograd/distributed/optimizer.h"
#include "tandem/autograd/ops.h"
#include "tandem/c10d/rpc/agent.h"
#include "tandem/c10d/rpc/client.h"
#include "tandem/c10d/rpc/codec.h"
#include "tandem/c10d/rpc/message.h"
#include "tandem/c10d/rpc/router.h"
#include "tandem/tests/harness/ranks.h"
#include "tests/compatibility/v0_1_0/helpers.h"

namespace tandem::compatibility {

// A type that is sent by a Codec of the user's own.
struct Caption {
  uint8_t size = 0;
  std::string text;
  Tensor picture;
};

}  // namespace tandem::compatibility

template <>
struct tandem::c10d::rpc::Codec<tandem::compatibility::Caption> {
  static std::string Name() { return "caption"; }
  static void Write(Writer& out, const compatibility::Caption& caption) {
    out.WritePlain(caption.size);
    out.WriteText(caption.text);
    out.WriteTensor(caption.picture);
    out.WritePlain<uint64_t>(0);
  }
  static void Read(Reader& in, compatibility::Caption& caption) {
    caption.size = in.ReadPlain<uint8_t>();
    caption.text = in.ReadText();
    caption.picture = in.ReadTensor();
    if (in.ReadCount() != 0) in.Fail(DataLoss("the count is wrong"));
  }
};

namespace tandem::compatibility {
namespace {

namespace rpc = c10d::rpc;
namespace distributed = autograd::distributed;

// A type that is sent by its list of fields: one of each kind that has a codec.
struct Everything {
  static constexpr char kRpcName[] = "everything";
  static auto Fields(auto& self) {
    return std::tie(self.plain, self.nested, self.tensor, self.caption);
  }

  std::tuple<bool, double, DType> plain;
  std::map<std::string, std::pair<std::vector<int>, std::optional<int>>> nested;
  Tensor tensor;
  Caption caption;
};

// Returns the only agent of a job, which has not been started.
std::unique_ptr<rpc::Agent> NewAgent() {
  const rpc::AgentOptions options = {
      .name = "self",
      .rank = 0,
      .size = 1,
      .store = std::make_shared<c10d::MemoryStore>(),
      .job = "job",
      .timeout = kTimeout,
      .creation_timeout = kTimeout,
      .threads = 2,
      .max_message_bytes = 1 << 20,
      .network = {.address = "127.0.0.1"},
      .always_use_tcp = false};
  return rpc::Agent::Create(options).value();
}

TEST(RpcTest, Codecs) {
  const Everything sent = {.plain = {true, 0.5, DType::kInt8},
                           .nested = {{"key", {{1, 2}, 3}}},
                           .tensor = Floats({4}),
                           .caption = {5, "text", Floats({6})}};
  EXPECT_FALSE(rpc::Codec<Everything>::Name().empty());
  rpc::Writer out(nullptr, /*peer=*/1, /*limit=*/4096, /*is_reply=*/true,
                  nullptr);
  out.Write(sent, "literal", std::string_view("view"));
  EXPECT_TRUE(out.peer() == 1 && out.is_reply() && out.status().ok());

  rpc::Reader in(std::move(out).Finish().value(), /*peer=*/0, nullptr);
  Everything received;
  std::string literal;
  std::string view;
  in.Read(received, literal, view);
  EXPECT_TRUE(Succeeds(in.Finish()));
  EXPECT_TRUE(received.plain == sent.plain && received.nested == sent.nested);
  EXPECT_TRUE(Holds(received.tensor, {4}));
  EXPECT_TRUE(received.caption.size == 5 && received.caption.text == "text");
  EXPECT_TRUE(Holds(received.caption.picture, {6}));
  EXPECT_EQ(literal + view, "literalview");
}

// A handler that is a plain function, and takes the request.
int AddCaller(const rpc::Request& request, int value) {
  const rpc::Request copy = {.caller = request.caller, .stop = request.stop};
  return copy.stop.stop_requested() ? -1 : value + copy.caller;
}

TEST(RpcTest, Calls) {
  const std::unique_ptr<rpc::Agent> agent = NewAgent();
  std::atomic<int> notified = 0;
  // One handler for each kind of result.
  EXPECT_TRUE(Succeeds(agent->Register(
      "value", AddCaller, rpc::HandlerOptions{.is_urgent = true})));
  EXPECT_TRUE(Succeeds(agent->Register("void", [&](int n) { notified += n; })));
  EXPECT_TRUE(
      Succeeds(agent->Register("status", [](int) { return DataLoss("a"); })));
  EXPECT_TRUE(Succeeds(agent->Register(
      "status or", [](int n) -> absl::StatusOr<int> { return n; })));
  EXPECT_TRUE(Succeeds(
      agent->Register("future", [](int n) { return Future<int>(n); })));
  agent->Start();

  const rpc::Client& client = *agent;
  EXPECT_TRUE(client.rank() == 0 && client.size() == 1);
  EXPECT_TRUE(client.name() == "self" && client.names().at(0) == "self");
  const rpc::Worker by_name = "self";
  const rpc::CallOptions options = {
      .timeout = kTimeout, .stop = std::stop_token(), .is_urgent = true};
  EXPECT_EQ(client.Call<int>(0, "value", 1).Wait().value(), 1);
  EXPECT_EQ(client.Call<int>(by_name, "status or", 2).Wait().value(), 2);
  EXPECT_EQ(client.CallWith<int>(options, 0, "future", 3).Wait().value(), 3);
  EXPECT_TRUE(absl::IsDataLoss(client.Call(0, "status", 0).Wait()));
  EXPECT_TRUE(absl::IsNotFound(client.CallWith(options, 0, "none", 0).Wait()));
  EXPECT_TRUE(Succeeds(client.Notify(0, "void", 1)));
  EXPECT_TRUE(Succeeds(client.NotifyWith(options, 0, "void", 2)));

  const rpc::Remote<int> remote = client.Keep(7);
  EXPECT_TRUE(remote.owner() == 0 && rpc::Remote<int>().owner() == -1);
  EXPECT_EQ(*remote.Local().value(), 7);
  EXPECT_EQ(remote.Fetch().Wait().value(), 7);
  EXPECT_EQ(remote.Fetch(options).Wait().value(), 7);

  EXPECT_TRUE(Succeeds(agent->Shutdown()));
  EXPECT_EQ(notified.load(), 3);
  agent->ShutdownNow();
  EXPECT_FALSE(client.Call(0, "void", 0).Wait().ok());
}

// Creates an agent and a runtime with default options, from the launcher's
// variables.
absl::Status ServeWithDefaults(const test::Rank& /*rank*/) {
  TANDEM_ASSIGN_OR_RETURN(const auto agent, rpc::Agent::Create());
  TANDEM_RETURN_IF_ERROR(distributed::Runtime::Create(*agent).status());
  EXPECT_EQ(agent->name(), "worker0");
  agent->Start();
  return agent->Shutdown(kTimeout);
}

TEST(RpcTest, Defaults) {
  EXPECT_TRUE(Succeeds(test::RunRanks(1, ServeWithDefaults)[0]));
}

TEST(DistributedAutogradTest, PassesAndOptimizers) {
  using autograd::Variable;
  const std::unique_ptr<rpc::Agent> agent = NewAgent();
  const distributed::RuntimeOptions runtime_options = {.lease = kTimeout};
  const auto runtime =
      distributed::Runtime::Create(*agent, runtime_options).value();
  const Variable weight = Variable::Parameter(Floats({2}));
  EXPECT_TRUE(Succeeds(
      agent->Register("scale", [&](const Variable& x) { return weight * x; })));
  agent->Start();

  using distributed::DistributedOptimizer;
  const rpc::Remote<Variable> remote = runtime.client().Keep(weight);
  const DistributedOptimizer::Rule adam = autograd::AdamOptions();
  auto optimizer =
      DistributedOptimizer::Create(runtime, {remote}, adam).value();
  optimizer =
      DistributedOptimizer::Create(runtime, {remote}, autograd::SgdOptions())
          .value();
  optimizer.set_learning_rate(0.5);
  EXPECT_EQ(optimizer.learning_rate(), 0.5);
  {
    const distributed::ScopedContext scoped(runtime);
    const distributed::Context context =
        distributed::Context::Current().value();
    const distributed::Context::Scope entered = context.Enter();
    EXPECT_TRUE(context.id() == scoped.id() && context.status().ok());
    EXPECT_EQ(runtime.num_contexts(), 1);
    const auto forward = [&] {
      return agent->Call<Variable>(0, "scale", Variable::Constant(Floats({3})))
          .Wait()
          .value();
    };
    const distributed::PassOptions options = {.keep_graph = true,
                                              .timeout = kTimeout};
    const Variable loss = forward();
    const std::vector<autograd::Output> outputs = {{loss}};
    EXPECT_TRUE(Succeeds(context.Backward(loss, options)));
    EXPECT_TRUE(Succeeds(context.Backward(outputs, options)));
    EXPECT_TRUE(Succeeds(context.Backward(outputs)));
    EXPECT_TRUE(Succeeds(context.Backward(forward())));
    EXPECT_TRUE(Holds(context.grad(weight).value(), {12}));
    EXPECT_TRUE(Succeeds(optimizer.Step(context)));
  }
  EXPECT_TRUE(Holds(weight.value(), {-4}));
  EXPECT_TRUE(runtime.AwaitNoContexts(kTimeout));
  EXPECT_TRUE(Succeeds(agent->Shutdown()));
}

}  // namespace
}  // namespace tandem::compatibility
