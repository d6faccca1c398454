// Memory that avoids page faults, which can cost more than the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/threads.h"

namespace fastcnn {

// Asks Linux to back the whole huge pages inside a fresh allocation with such pages.
void prefer_huge_pages(void* data, size_t bytes);

// Zeroes memory.
void clear(Threads threads, void* data, size_t bytes);

// As `clear`, for a private anonymous mapping of which only some rows are about to be written.
// Its huge pages without such a row go back to the system, and then read as zeros.
void clear_mapping(Threads threads, char* data, size_t bytes, const int64_t* rows, int64_t count,
                   size_t row_bytes);

// Uninitialised working memory, aligned to a cache line. Each thread keeps a few such blocks
// between calls.
class Scratch {
 public:
  explicit Scratch(size_t bytes = 0);
  Scratch(Scratch&& other) noexcept;
  Scratch& operator=(Scratch&& other) noexcept;
  ~Scratch();

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace fastcnn
