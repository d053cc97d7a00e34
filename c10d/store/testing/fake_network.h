// A fake name service, and an address that this host does not have.
//
// Linking this library replaces getaddrinfo and bind throughout a test, so no
// lookup reaches a real name server. Numeric addresses work as usual, and these
// names resolve to 127.0.0.1:
//
//   localhost  Always.
//   late.test  Except as FailNextLookups says.

#ifndef TANDEM_C10D_STORE_TESTING_FAKE_NETWORK_H_
#define TANDEM_C10D_STORE_TESTING_FAKE_NETWORK_H_

namespace tandem::test {

// Binding to this address fails as if it were another host's. It is a loopback
// address, so that a stray connection to it goes nowhere.
inline constexpr char kForeignAddress[] = "127.0.0.9";

// Makes the next `count` lookups of "late.test" find no such name. Thread-safe.
void FailNextLookups(int count);

}  // namespace tandem::test

#endif  // TANDEM_C10D_STORE_TESTING_FAKE_NETWORK_H_
