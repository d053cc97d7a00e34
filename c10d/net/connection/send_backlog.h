#ifndef TANDEM_C10D_NET_CONNECTION_SEND_BACKLOG_H_
#define TANDEM_C10D_NET_CONNECTION_SEND_BACKLOG_H_

#include <cstddef>
#include <string>
#include <string_view>

namespace tandem::c10d {

// The bytes that a socket has not taken yet. Its total cost is linear in their
// number, however few the socket takes at a time.
//
// Thread-compatible.
class SendBacklog {
 public:
  bool empty() const { return unsent().empty(); }
  std::string_view unsent() const {
    return std::string_view(bytes_).substr(sent_);
  }

  void Append(std::string_view bytes) { bytes_.append(bytes); }

  // Drops the first `count` bytes of unsent().
  void MarkSent(size_t count) {
    sent_ += count;
    // Shifting then moves no more bytes than were sent since the last shift.
    if (sent_ < bytes_.size() - sent_) return;
    bytes_.erase(0, sent_);
    sent_ = 0;
  }

 private:
  std::string bytes_;
  size_t sent_ = 0;  // How many of `bytes_` have been sent.
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_NET_CONNECTION_SEND_BACKLOG_H_
