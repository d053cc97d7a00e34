// The functions of the C ABI that create, describe, replace and end process
// groups.

#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "tandem/c10d/c10d.h"
#include "tandem/capi/bindings/boundary.h"
#include "tandem/capi/gpu/gpu.h"

namespace tandem::capi {
namespace {

using c10d::ProcessGroup;
using MaybeGroup = absl::StatusOr<std::optional<ProcessGroup>>;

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

absl::StatusOr<c10d::GrowOptions> ToGrowOptions(
    const tandem_regroup_options* pointer) {
  TANDEM_ASSIGN_OR_RETURN(const tandem_regroup_options given,
                          ReadStruct(pointer, "tandem_regroup_options"));
  c10d::GrowOptions options;
  if (given.patience != 0) options.patience = ToDuration(given.patience);
  if (given.min_size != 0) options.min_size = given.min_size;
  if (given.max_size != 0) options.max_size = given.max_size;
  return options;
}

MaybeGroup Regroup(const ProcessGroup& group,
                   const tandem_regroup_options* options) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::GrowOptions given,
                          ToGrowOptions(options));
  return group.Regroup(
      {.patience = given.patience, .min_size = given.min_size});
}

MaybeGroup Grow(const ProcessGroup& group,
                const tandem_regroup_options* options) {
  TANDEM_ASSIGN_OR_RETURN(const c10d::GrowOptions given,
                          ToGrowOptions(options));
  return group.Grow(given);
}

// Works like MakeHandle for a group. `make` returns a MaybeGroup, and the
// result is NULL if that holds no group. `name` is the name of `result`.
template <typename F>
tandem_error* MakeGroup(tandem_group** result, const char* name, F make) {
  return Guard([&]() -> absl::Status {
    if (result == nullptr) return NullArgument(name);
    *result = nullptr;
    TANDEM_ASSIGN_OR_RETURN(std::optional<ProcessGroup> group, make());
    if (group) *result = new tandem_group{*std::move(group)};
    return absl::OkStatus();
  });
}

// Works like MakeGroup for a group that `make` derives from `parent`.
template <typename F>
tandem_error* DeriveGroup(tandem_group* parent, tandem_group** result,
                          const char* name, F make) {
  return MakeGroup(result, name, [&]() -> MaybeGroup {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{parent, "group"}}));
    return make(parent->group);
  });
}

// Implements tandem_group_create and tandem_group_join. See InitOptions::join.
tandem_error* CreateGroup(const tandem_group_options* options,
                          std::optional<bool> join, tandem_group** result) {
  return MakeGroup(result, "group", [&]() -> MaybeGroup {
    TANDEM_ASSIGN_OR_RETURN(const tandem_group_options given,
                            ReadStruct(options, "tandem_group_options"));
    TANDEM_ASSIGN_OR_RETURN(c10d::InitOptions init, ToInitOptions(given));
    init.join = join;
    return ProcessGroup::Create(init);
  });
}

}  // namespace

extern "C" {

tandem_error* tandem_group_create(const tandem_group_options* options,
                                  tandem_group** group) {
  return CreateGroup(options, /*join=*/std::nullopt, group);
}

tandem_error* tandem_group_join(const tandem_group_options* options,
                                tandem_group** group) {
  return CreateGroup(options, /*join=*/true, group);
}

tandem_error* tandem_group_subgroup(tandem_group* group, const int* ranks,
                                    size_t count, tandem_group** subgroup) {
  return DeriveGroup(
      group, subgroup, "subgroup",
      [&](const ProcessGroup& parent) -> MaybeGroup {
        TANDEM_RETURN_IF_ERROR(CheckNotNull({{ranks, "ranks", count > 0}}));
        return parent.Subgroup({ranks, count});
      });
}

tandem_error* tandem_group_split(tandem_group* group, int color, int key,
                                 tandem_group** subgroup) {
  return DeriveGroup(
      group, subgroup, "subgroup", [&](const ProcessGroup& parent) {
        return parent.Split(color >= 0 ? std::optional(color) : std::nullopt,
                            key);
      });
}

tandem_error* tandem_group_regroup(tandem_group* group,
                                   const tandem_regroup_options* options,
                                   tandem_group** new_group) {
  return DeriveGroup(
      group, new_group, "new_group",
      [&](const ProcessGroup& old) { return Regroup(old, options); });
}

tandem_error* tandem_group_grow(tandem_group* group,
                                const tandem_regroup_options* options,
                                tandem_group** new_group) {
  tandem_error* const error =
      DeriveGroup(group, new_group, "new_group",
                  [&](const ProcessGroup& old) { return Grow(old, options); });
  // An argument that was refused here must fail the group too, as Grow's own
  // errors have, or the other ranks would wait for this one.
  if (error != nullptr) {
    tandem_error_free(tandem_group_abort(group, tandem_error_message(error)));
  }
  return error;
}

int64_t tandem_group_epoch(const tandem_group* group) {
  return group != nullptr ? group->group.epoch() : -1;
}

int tandem_group_initial_size(const tandem_group* group) {
  return group != nullptr ? group->group.initial_size() : 0;
}

size_t tandem_group_parent_ranks(const tandem_group* group, const int** ranks) {
  const absl::Span<const int> all =
      group != nullptr ? group->group.parent_ranks() : absl::Span<const int>();
  if (ranks != nullptr) *ranks = all.data();
  return all.size();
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

tandem_error* tandem_group_store(tandem_group* group, tandem_store** store) {
  return MakeHandle(store,
                    [&]() -> absl::StatusOr<std::shared_ptr<c10d::Store>> {
                      TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
                      return group->group.store();
                    });
}

tandem_error* tandem_group_set_timeout(tandem_group* group,
                                       tandem_milliseconds timeout) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    return group->group.SetTimeout(ToDuration(timeout));
  });
}

tandem_error* tandem_group_check_peers(tandem_group* group) {
  return Guard([&]() -> absl::Status {
    TANDEM_RETURN_IF_ERROR(CheckNotNull({{group, "group"}}));
    return group->group.CheckPeers();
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
