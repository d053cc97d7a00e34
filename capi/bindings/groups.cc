// The functions of the C ABI that create, describe and end process groups.

#include <optional>
#include <string_view>
#include <utility>

#include "tandem/c10d/c10d.h"
#include "tandem/capi/bindings/boundary.h"
#include "tandem/capi/gpu/gpu.h"

namespace tandem::capi {
namespace {

using c10d::ProcessGroup;

absl::StatusOr<c10d::BackendFactory> ChooseBackend(
    const tandem_group_options& options) {
  const std::string_view name =
      options.backend != nullptr ? options.backend : "";
  if (name != "nccl") {
    absl::StatusOr<c10d::BackendFactory> factory = c10d::BackendByName(name);
    if (factory.ok()) return factory;
    // The error of the C++ API lists other choices.
    if (name.empty()) {
      return InvalidArgument("TANDEM_BACKEND must be shm, tcp, hybrid or ucx");
    }
    return InvalidArgument(
        "there is no backend \"%s\"; the choices are shm, tcp, hybrid, ucx and "
        "nccl",
        name);
  }
  if (!std::in_range<int>(options.cuda_device)) {
    return InvalidArgument("there is no GPU %d", options.cuda_device);
  }
  return NcclBackendOn(static_cast<int>(options.cuda_device));
}

absl::StatusOr<c10d::InitOptions> ToInitOptions(
    const tandem_group_options& given) {
  c10d::InitOptions options;
  TANDEM_ASSIGN_OR_RETURN(options.backend, ChooseBackend(given));
  if (given.timeout != 0) options.timeout = ToDuration(given.timeout);
  // A rank with no size is passed on too, to be refused.
  if (given.size != 0 || given.rank != 0) options.rank = given.rank;
  if (given.size != 0) options.size = given.size;
  if (given.store != nullptr) options.store = given.store->store;
  if (given.store_host != nullptr) options.store_host = given.store_host;
  if (given.name != nullptr) options.name = given.name;
  return options;
}

// Works like MakeHandle for a subgroup of `parent`, which this rank may not be
// in. `make` takes the parent and returns what ProcessGroup::Subgroup does.
template <typename F>
tandem_error* MakeSubgroup(tandem_group* parent, tandem_group** result,
                           F make) {
  return Guard([&]() -> absl::Status {
    if (result == nullptr) return NullArgument("subgroup");
    *result = nullptr;
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{parent, "group"}}));
    TANDEM_ASSIGN_OR_RETURN(std::optional<ProcessGroup> subgroup,
                            make(parent->group));
    if (subgroup) *result = new tandem_group{*std::move(subgroup)};
    return absl::OkStatus();
  });
}

}  // namespace

extern "C" {

tandem_error* tandem_group_create(const tandem_group_options* options,
                                  tandem_group** group) {
  return MakeHandle(group, [&]() -> absl::StatusOr<ProcessGroup> {
    TANDEM_ASSIGN_OR_RETURN(const tandem_group_options given,
                            ReadStruct(options, "tandem_group_options"));
    TANDEM_ASSIGN_OR_RETURN(const c10d::InitOptions init, ToInitOptions(given));
    return ProcessGroup::Create(init);
  });
}

tandem_error* tandem_group_subgroup(tandem_group* group, const int* ranks,
                                    size_t count, tandem_group** subgroup) {
  return MakeSubgroup(
      group, subgroup,
      [&](const ProcessGroup& parent)
          -> absl::StatusOr<std::optional<ProcessGroup>> {
        TANDEM_RETURN_IF_ERROR(CheckNotNull({{ranks, "ranks", count > 0}}));
        return parent.Subgroup({ranks, count});
      });
}

tandem_error* tandem_group_split(tandem_group* group, int color, int key,
                                 tandem_group** subgroup) {
  return MakeSubgroup(group, subgroup, [&](const ProcessGroup& parent) {
    return parent.Split(color >= 0 ? std::optional(color) : std::nullopt, key);
  });
}

int tandem_group_rank(const tandem_group* group) {
  return group != nullptr ? group->group.rank() : -1;
}

int tandem_group_size(const tandem_group* group) {
  return group != nullptr ? group->group.size() : 0;
}

const char* tandem_group_backend(const tandem_group* group) {
  return group != nullptr ? group->backend_name.c_str() : "";
}

tandem_error* tandem_group_allocator(tandem_group* group,
                                     tandem_allocator** allocator) {
  return MakeHandle(allocator, [&]() -> absl::StatusOr<Allocator> {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    return group->group.allocator();
  });
}

tandem_error* tandem_group_set_timeout(tandem_group* group,
                                       tandem_milliseconds timeout) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    return group->group.SetTimeout(ToDuration(timeout));
  });
}

tandem_error* tandem_group_abort(tandem_group* group, const char* reason) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    group->group.Abort(reason != nullptr ? reason : "no reason was given");
    return absl::OkStatus();
  });
}

tandem_error* tandem_group_close(tandem_group* group,
                                 tandem_milliseconds grace_period) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    return group->group.CloseOrAbort(ToDuration(grace_period));
  });
}

void tandem_group_release(tandem_group* group) { delete group; }

}  // extern "C"
}  // namespace tandem::capi
