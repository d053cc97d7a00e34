#include "tandem/c10d/launch/job_store.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tandem/core/status.h"

namespace tandem::c10d::launcher {
namespace {

constexpr char kKeyPrefix[] = "tandem/launch/";
constexpr char kRecordKey[] = "tandem/launch/job";

// A longer time between two observations means that the store was away, or that
// this process was suspended.
constexpr absl::Duration kMaxObservationGap = absl::Seconds(2);

std::string GenerationPrefix(const LaunchRecord& record) {
  return absl::StrCat(kKeyPrefix, record.generation, "/");
}

std::string HeartbeatKey(const LaunchRecord& record,
                         const std::string& node_id) {
  return absl::StrCat(GenerationPrefix(record), "heartbeat/", node_id);
}

// Returns the values of the counters `keys`, without waiting for missing ones.
absl::StatusOr<std::vector<std::string>> ReadCounters(
    Store& store, const std::vector<std::string>& keys) {
  if (keys.empty()) return std::vector<std::string>();
  TANDEM_ASSIGN_OR_RETURN(const bool all_exist, store.Check(keys));
  if (!all_exist) {
    for (const std::string& key : keys) {
      TANDEM_RETURN_IF_ERROR(store.Add(key, 0).status());
    }
  }
  return store.MultiGet(keys, store.timeout());
}

}  // namespace

absl::StatusOr<std::optional<LaunchRecord>> ReadRecord(Store& store) {
  // Unlike Get, this does not wait for a missing key.
  TANDEM_ASSIGN_OR_RETURN(const std::string text,
                          store.CompareSet(kRecordKey, "", ""));
  if (text.empty()) return std::nullopt;
  return LaunchRecord::Parse(text);
}

absl::StatusOr<bool> ReplaceRecord(Store& store,
                                   const std::optional<LaunchRecord>& expected,
                                   const LaunchRecord& desired) {
  if (expected == desired) return true;
  const std::string text = desired.Serialize();
  TANDEM_ASSIGN_OR_RETURN(
      const std::string result,
      store.CompareSet(kRecordKey, expected ? expected->Serialize() : "",
                       text));
  return result == text;
}

std::string MemberKey(const LaunchRecord& record, const std::string& node_id,
                      int serial) {
  return absl::StrCat(GenerationPrefix(record), "member/", node_id, "/",
                      serial);
}

absl::StatusOr<std::map<std::string, std::string>> ReadMemberKeys(
    Store& store, const std::set<std::string>& keys) {
  std::map<std::string, std::string> values;
  if (keys.empty()) return values;
  // Usually all the keys exist, and two calls read them. MultiGet times out if
  // one is deleted between the calls.
  const std::vector<std::string> list(keys.begin(), keys.end());
  TANDEM_ASSIGN_OR_RETURN(const bool all_exist, store.Check(list));
  if (all_exist) {
    const absl::StatusOr<std::vector<std::string>> all =
        store.MultiGet(list, absl::Milliseconds(250));
    if (all.ok()) {
      for (size_t i = 0; i < list.size(); ++i) values[list[i]] = (*all)[i];
      return values;
    }
  }
  for (const std::string& key : keys) {
    // CompareSet returns the expected value for a missing key, and neither
    // waits for that key nor creates it.
    constexpr char kMissing[] = "missing";
    TANDEM_ASSIGN_OR_RETURN(std::string value,
                            store.CompareSet(key, kMissing, kMissing));
    if (value != kMissing) values[key] = std::move(value);
  }
  return values;
}

absl::Status DeleteEarlierGenerations(Store& store,
                                      const LaunchRecord& record) {
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> keys,
                          store.ListKeys());
  const std::string current = GenerationPrefix(record);
  for (const std::string& key : keys) {
    if (key.starts_with(kKeyPrefix) && !key.starts_with(current) &&
        key != kRecordKey) {
      TANDEM_RETURN_IF_ERROR(store.Delete(key).status());
    }
  }
  return absl::OkStatus();
}

absl::Duration Heartbeats::interval() const {
  return std::min(absl::Milliseconds(500), timeout_ / 30);
}

absl::Status Heartbeats::Send(Store& store, const LaunchRecord& record) const {
  return store.Add(HeartbeatKey(record, own_id_), 1).status();
}

absl::Status Heartbeats::Observe(Store& store, const LaunchRecord& record) {
  std::vector<const Node*> others;
  std::vector<std::string> keys;
  for (const Node& node : record.nodes) {
    if (node.id == own_id_ || !node.is_active()) continue;
    others.push_back(&node);
    keys.push_back(HeartbeatKey(record, node.id));
  }
  TANDEM_ASSIGN_OR_RETURN(const std::vector<std::string> counters,
                          ReadCounters(store, keys));
  const absl::Duration gap = std::exchange(since_observed_, {}).Elapsed();
  const auto extend = [gap](absl::Duration silence) {
    return gap > kMaxObservationGap ? absl::ZeroDuration() : silence + gap;
  };
  member_silence_ = extend(member_silence_);
  std::map<std::string, Peer> peers;
  for (size_t i = 0; i < others.size(); ++i) {
    Peer& peer = peers[others[i]->id];
    peer.counter = counters[i];
    if (const auto last = peers_.find(others[i]->id); last != peers_.end()) {
      const bool changed = last->second.counter != peer.counter;
      peer.heard = changed || last->second.heard;
      if (!changed) peer.silence = extend(last->second.silence);
    }
    if (peer.silence == absl::ZeroDuration() &&
        others[i]->state == NodeState::kHasMembers) {
      member_silence_ = absl::ZeroDuration();
    }
  }
  peers_ = std::move(peers);
  return absl::OkStatus();
}

bool Heartbeats::WasHeard(const Node& node) const {
  const auto peer = peers_.find(node.id);
  return peer != peers_.end() && peer->second.heard;
}

void Heartbeats::ForgetHeartbeats() {
  for (auto& [id, peer] : peers_) peer.heard = false;
}

absl::Duration Heartbeats::Silence(const Node& node) const {
  const auto peer = peers_.find(node.id);
  return peer == peers_.end() ? absl::ZeroDuration() : peer->second.silence;
}

}  // namespace tandem::c10d::launcher
