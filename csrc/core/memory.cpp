#include "core/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>
#include <vector>

namespace fastcnn {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

// One thread's freed Scratch blocks.
struct Spares {
  // Under AddressSanitizer nothing is reused, so that each block ends where it was asked to.
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kLargest = 0;
#else
  static constexpr size_t kLargest = 16 << 20;
#endif
  struct Block {
    void* data = nullptr;
    size_t capacity = 0;
  } blocks[8];

  ~Spares() {
    for (Block& block : blocks) std::free(block.data);
  }
};
thread_local Spares spares;

// Whether the pages now read as zeros. Only Linux promises that, and not for locked memory.
bool discard([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  return madvise(data, bytes, MADV_DONTNEED) == 0;
#else
  return false;
#endif
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage,
                  end = (address + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void clear(Threads threads, void* data, size_t bytes) {
  threads.for_work(bytes / 16).run_ranges(bytes, 1 << 19, [&](int64_t begin, int64_t end) {
    std::memset(static_cast<char*>(data) + begin, 0, end - begin);
  });
}

void clear_mapping(Threads threads, char* data, size_t bytes, const int64_t* rows, int64_t count,
                   size_t row_bytes) {
  const int64_t misalignment = reinterpret_cast<uintptr_t>(data) % kHugePage;
  const int64_t pages = ceil_div(misalignment + bytes, kHugePage);
  std::vector<char> written(pages);
  for (int64_t i = 0; i < count; ++i) {
    const size_t start = misalignment + rows[i] * row_bytes;
    for (size_t page = start / kHugePage; page * kHugePage < start + row_bytes; ++page) {
      written[page] = true;
    }
  }
  const auto offset = [&](int64_t page) {
    return std::clamp<int64_t>(page * kHugePage - misalignment, 0, bytes);
  };
  std::vector<int64_t> to_clear;
  for (int64_t page = 0, end = 0; page < pages; page = end) {
    while (end < pages && written[end] == written[page]) ++end;
    if (written[page] || !discard(data + offset(page), offset(end) - offset(page))) {
      while (page < end) to_clear.push_back(page++);
    }
  }
  threads.for_work(bytes).run_tasks(to_clear.size(), [&](int64_t i) {
    std::memset(data + offset(to_clear[i]), 0, offset(to_clear[i] + 1) - offset(to_clear[i]));
  });
}

Scratch::Scratch(size_t bytes) {
  if (bytes == 0) return;
  Spares::Block* tightest = nullptr;
  for (auto& block : spares.blocks) {
    if (block.capacity >= bytes && (!tightest || block.capacity < tightest->capacity)) {
      tightest = &block;
    }
  }
  if (tightest) {
    std::swap(data_, tightest->data);
    std::swap(capacity_, tightest->capacity);
    return;
  }
  if (posix_memalign(&data_, 64, bytes) != 0) throw std::bad_alloc();
  capacity_ = bytes;
  prefer_huge_pages(data_, bytes);
}

Scratch::Scratch(Scratch&& other) noexcept { *this = std::move(other); }

Scratch& Scratch::operator=(Scratch&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(capacity_, other.capacity_);
  return *this;
}

Scratch::~Scratch() {
  if (!data_) return;
  Spares::Block* smallest = spares.blocks;
  for (auto& block : spares.blocks) {
    if (block.capacity < smallest->capacity) smallest = &block;
  }
  if (capacity_ <= Spares::kLargest && capacity_ > smallest->capacity) {
    std::swap(data_, smallest->data);
    std::swap(capacity_, smallest->capacity);
  }
  std::free(data_);
}

}  // namespace fastcnn
