#include "tandem/core/fork/shared_resources.h"

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "tandem/core/fork_stamp.h"

namespace tandem {
namespace {

// A listed mapping, apart from its start.
struct FileRange {
  std::byte* end;
  int fd;
  size_t file_offset;
};

struct ResourceList {
  std::set<int> descriptors;
  std::map<std::byte*, FileRange> mappings;  // By start. None overlap.
};

// Guards `resource_list`, which is made on first use and never destroyed.
constinit std::mutex resource_list_mutex;
constinit ResourceList* resource_list = nullptr;

// Gives access to the list, and holds its lock while in scope.
class LockedList {
 public:
  LockedList() {
    if (resource_list == nullptr) resource_list = new ResourceList;
  }
  ResourceList* operator->() const { return resource_list; }

 private:
  const internal::ForkStamp installs_handlers_;
  const std::lock_guard<std::mutex> lock_{resource_list_mutex};
};

// Removes any part of the given range from `mappings`.
void EraseRange(std::map<std::byte*, FileRange>& mappings, std::byte* data,
                size_t bytes) {
  std::byte* const end = data + bytes;
  // Split the mappings that straddle either end of the range.
  for (std::byte* const edge : {data, end}) {
    const auto after = mappings.lower_bound(edge);
    if (after == mappings.begin()) continue;
    auto& [start, range] = *std::prev(after);
    if (range.end <= edge) continue;
    mappings[edge] = {range.end, range.fd, range.file_offset + (edge - start)};
    range.end = edge;
  }
  mappings.erase(mappings.lower_bound(data), mappings.lower_bound(end));
}

}  // namespace

int SharedResources::OpenDescriptor(absl::FunctionRef<int()> open) {
  const LockedList list;
  // Allocate first, so that nothing can fail or change errno after `open`.
  std::set<int> one = {0};
  auto entry = one.extract(one.begin());
  const int fd = entry.value() = open();
  if (fd >= 0) list->descriptors.insert(std::move(entry));
  return fd;
}

void SharedResources::RemoveDescriptor(int fd, bool close) {
  const LockedList list;
  list->descriptors.erase(fd);
  if (close) ::close(fd);
}

void SharedResources::AddMapping(std::byte* data, size_t bytes, int fd,
                                 size_t file_offset) {
  const LockedList list;
  EraseRange(list->mappings, data, bytes);
  list->mappings[data] = {data + bytes, fd, file_offset};
}

void SharedResources::RemoveMapping(std::byte* data, size_t bytes) {
  const LockedList list;
  EraseRange(list->mappings, data, bytes);
}

void SharedResources::BeforeFork() { resource_list_mutex.lock(); }

void SharedResources::AfterForkInParent() { resource_list_mutex.unlock(); }

void SharedResources::AfterForkInChild() {
  if (resource_list != nullptr) {
    for (const auto& [start, range] : resource_list->mappings) {
      const size_t bytes = range.end - start;
      // If the kernel will not promise the memory for a private copy, a write
      // must fault rather than reach the parent.
      for (const int access : {PROT_READ | PROT_WRITE, PROT_READ}) {
        if (mmap(start, bytes, access, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                 range.fd, static_cast<off_t>(range.file_offset)) == start) {
          break;
        }
      }
      madvise(start, bytes, MADV_DONTDUMP);
    }
    for (const int fd : resource_list->descriptors) close(fd);
    *resource_list = {};
  }
  resource_list_mutex.unlock();
}

}  // namespace tandem
