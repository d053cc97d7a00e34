// Tests the server's protocol byte for byte. Opcodes are literals here, so that
// a change to the protocol's definitions cannot change these tests with it:
//
//    0 VALIDATE      5 CHECK       10 MULTI_GET      15 QUEUE_POP
//    1 SET           6 WAIT        11 MULTI_SET      16 QUEUE_LENGTH
//    2 COMPARE_SET   7 NUM_KEYS    12 CANCEL_WAIT    17 LIST_KEYS
//    3 GET           8 DELETE      13 PING           18 BARRIER
//    4 ADD           9 APPEND      14 QUEUE_PUSH

#include <array>
#include <cstdint>
#include <string>

#include "tandem/c10d/store/tcp_store.h"
#include "tandem/c10d/store/tcp_store_server.h"
#include "tandem/core/os/socket.h"
#include "tandem/tests/harness/matchers.h"

namespace tandem::c10d {
namespace {

// Returns the bytes of an integer, in host order.
template <typename T>
std::string Raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}
std::string U8(uint8_t value) { return Raw(value); }
std::string I64(int64_t value) { return Raw(value); }

// Returns `text` encoded as a key or value: its length, and then its bytes.
std::string Bytes(const std::string& text) {
  return I64(std::ssize(text)) + text;
}

// Returns the request with which every connection must start.
std::string Validate() { return U8(0) + Raw(uint32_t{0x3C85F7CE}); }

// A client that sends and expects literal bytes.
class RawClient {
 public:
  // Connects to the server on loopback, and sends `greeting`.
  RawClient(int port, const std::string& greeting)
      : socket_(ConnectTcp("127.0.0.1", port, deadline_).value()) {
    Send(greeting);
  }

  void Send(const std::string& request) {
    EXPECT_OK(tandem::Send(socket_, request, deadline_));
  }

  // Sends `request`, and expects exactly `reply`. A PING follows the request,
  // and its echo shows that the server sent nothing more. Expect("", "") thus
  // checks that no reply is waiting.
  void Expect(const std::string& request, const std::string& reply) {
    Send(request + U8(13) + "ping");
    ExpectInput(reply + "ping");
  }

  // Blocks for the next bytes from the server, and expects them to be
  // `expected`.
  void ExpectInput(const std::string& expected) {
    std::string input(expected.size(), '\0');
    EXPECT_OK(Receive(socket_, absl::MakeSpan(input), deadline_));
    EXPECT_EQ(input, expected);
  }

  // Returns whether the server hangs up without sending anything more.
  bool IsDisconnected() {
    std::array<char, 1> byte;
    return absl::IsUnavailable(
        Receive(socket_, absl::MakeSpan(byte), deadline_));
  }

 private:
  const Deadline deadline_ = Deadline::After(absl::Seconds(60));
  const Fd socket_;
};

// Provides a server on loopback, and two validated clients of it.
class WireTest : public ::testing::Test {
 protected:
  const std::unique_ptr<TcpStoreServer> server_ =
      TcpStoreServer::Start().value();
  RawClient first_{server_->port(), Validate()};
  RawClient second_{server_->port(), Validate()};
};

TEST_F(WireTest, KeysAndValues) {
  first_.Expect(U8(1) + Bytes("a") + Bytes(" 12abc"), "");
  first_.Expect(U8(4) + Bytes("a") + I64(-20), I64(-8));
  first_.Expect(U8(9) + Bytes("a") + Bytes("!"), "");
  first_.Expect(U8(3) + Bytes("a"), Bytes("-8!"));
  first_.Expect(U8(17), I64(1) + Bytes("a"));
  first_.Expect(
      U8(11) + I64(2) + Bytes("b") + Bytes("1") + Bytes("c") + Bytes("2"), "");
  first_.Expect(U8(2) + Bytes("c") + Bytes("2") + Bytes("3"), Bytes("3"));
  first_.Expect(U8(10) + I64(3) + Bytes("c") + Bytes("none") + Bytes("b"),
                Bytes("3") + Bytes("") + Bytes("1"));
  first_.Expect(U8(5) + I64(2) + Bytes("a") + Bytes("b"), U8(0));
  first_.Expect(U8(8) + Bytes("b"), I64(1));
  first_.Expect(U8(5) + I64(2) + Bytes("a") + Bytes("b"), U8(1));
  first_.Expect(U8(7), I64(2));
}

TEST_F(WireTest, ClientPutsASlashBeforeKeys) {
  ASSERT_OK(TcpStore::Connect("127.0.0.1", server_->port())
                .value()
                ->Set("key", "value"));
  first_.Expect(U8(3) + Bytes("/key"), Bytes("value"));
}

TEST_F(WireTest, WaitCountsKeysThatWereSetAndDeleted) {
  first_.Expect(U8(6) + I64(0), U8(0));
  first_.Expect(U8(6) + I64(2) + Bytes("a") + Bytes("b"), "");
  second_.Expect(U8(1) + Bytes("a") + Bytes("") + U8(8) + Bytes("a"), I64(1));
  first_.Expect("", "");
  second_.Expect(U8(4) + Bytes("b") + I64(1), I64(1));
  first_.ExpectInput(U8(0));
}

TEST_F(WireTest, CancelledWaitIsNeverAnswered) {
  first_.Expect(U8(6) + I64(1) + Bytes("a") + U8(12), U8(1));
  second_.Expect(U8(1) + Bytes("a") + Bytes(""), "");
  first_.Expect(U8(12), U8(1));
}

TEST_F(WireTest, Queues) {
  first_.Expect(U8(6) + I64(1) + Bytes("q"), "");
  second_.Expect(U8(14) + Bytes("q") + Bytes("x") + U8(14) + Bytes("q") +
                     Bytes("y") + U8(7),
                 I64(0));
  first_.ExpectInput(U8(0));
  first_.Expect(U8(16) + Bytes("q"), I64(2));
  const std::string pop = U8(15) + Bytes("q");
  first_.Expect(pop + pop + pop,
                I64(2) + Bytes("x") + I64(1) + Bytes("y") + I64(0));
}

TEST_F(WireTest, BarrierReleasesAtItsCount) {
  const std::string barrier = U8(18) + Bytes("barrier") + I64(3);
  first_.Expect(barrier, "");
  second_.Expect(barrier, "");
  first_.Expect("", "");
  RawClient(server_->port(), Validate()).Expect(barrier, U8(0));
  first_.ExpectInput(U8(0));
  second_.ExpectInput(U8(0));
}

TEST_F(WireTest, RequestMayArriveAByteAtATime) {
  for (const char byte : U8(1) + Bytes("key") + Bytes("value")) {
    first_.Send(std::string(1, byte));
    second_.Expect("", "");
  }
  first_.Expect(U8(3) + Bytes("key"), Bytes("value"));
}

TEST_F(WireTest, BadClientIsDisconnectedAndOthersGoOn) {
  // In order: another protocol, a wrong magic number, no VALIDATE, a second
  // VALIDATE, an unknown opcode, too long a key, too long a value, too many
  // keys.
  for (const std::string& request :
       {std::string("GET / HTTP/1.1\r\n\r\n"), U8(0) + "nope", U8(7),
        Validate() + Validate(), Validate() + U8(19),
        Validate() + U8(3) + I64(8193),
        Validate() + U8(1) + Bytes("k") + I64(-1),
        Validate() + U8(6) + I64(131073)}) {
    EXPECT_TRUE(RawClient(server_->port(), request).IsDisconnected())
        << ::testing::PrintToString(request);
  }
  RawClient(server_->port(), Validate())
      .Expect(U8(6) + I64(1) + Bytes("left while waiting"), "");
  first_.Expect(U8(1) + Bytes("left while waiting") + Bytes(""), "");
}

TEST_F(WireTest, ClientThatNeverReadsIsNotServedFurther) {
  // `first_` asks for 200 MiB of replies and reads none. The server must stop
  // before it reaches the SET of "ended" that follows those requests.
  first_.Expect(U8(1) + Bytes("big") + Bytes(std::string(1 << 20, 'x')), "");
  std::string requests;
  for (int i = 0; i < 200; ++i) requests += U8(3) + Bytes("big");
  first_.Send(U8(1) + Bytes("began") + Bytes("") + requests + U8(1) +
              Bytes("ended") + Bytes(""));
  second_.Send(U8(6) + I64(1) + Bytes("began"));
  second_.ExpectInput(U8(0));
  second_.Expect(U8(5) + I64(1) + Bytes("ended"), U8(1));
}

}  // namespace
}  // namespace tandem::c10d
