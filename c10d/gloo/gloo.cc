#include "tandem/c10d/gloo/gloo.h"

#include <utility>

#include "tandem/c10d/gloo/backend/network.h"

namespace tandem::c10d {

BackendFactory GlooBackend(NetworkOptions options) {
  return [options = std::move(options)](BackendContext& context) {
    return gloo::Network::Connect(context, options);
  };
}

}  // namespace tandem::c10d
