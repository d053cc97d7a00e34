#ifndef TANDEM_CORE_OS_HOST_H_
#define TANDEM_CORE_OS_HOST_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

// Returns the host name or IP address that `typed` stands for: without the
// whitespace around it, such as the carriage return of a DOS line ending, and
// without the brackets around an IPv6 address. Nothing is looked up.
//
// Returns InvalidArgument for text that no name service could ever resolve,
// such as a URL or a host with a port, so that callers do not wait for it.
absl::StatusOr<std::string> NormalizeHost(std::string_view typed);

}  // namespace tandem

#endif  // TANDEM_CORE_OS_HOST_H_
