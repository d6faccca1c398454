#include "core/predict/shared_rows.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "core/simd/kernels.h"
#include "core/threads.h"

namespace fastcnn {
namespace {

constexpr int32_t kNoRow = -1, kBeingAdded = -2;
constexpr int64_t kHugePage = 2 << 20;

// Taking shared memory 4 KB at a time costs more than computing its rows. Linux 6.1 and later give
// a whole huge page on request, once some of it exists. Elsewhere this does nothing.
void take_huge_page([[maybe_unused]] char* page) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23, kCollapse = 25;  // MADV_*, which older C libraries lack
  if (madvise(page, 1, kPopulateWrite) == 0) madvise(page, kHugePage, kCollapse);
#endif
}

}  // namespace

SharedRows::SharedRows(int64_t ids, int64_t capacity, int64_t row_bytes)
    : capacity_(capacity), row_bytes_(row_bytes) {
  const int64_t rows_bytes = round_up(capacity * row_bytes + kOverread, 64);
  const int64_t bytes = rows_bytes + 64 + ids * sizeof(int32_t);
  // A huge page needs an aligned address, so the table goes inside a larger reservation.
  reserved_bytes_ = bytes + kHugePage;
  constexpr int flags = MAP_ANONYMOUS | MAP_NORESERVE;
  reserved_ = mmap(nullptr, reserved_bytes_, PROT_NONE, MAP_PRIVATE | flags, -1, 0);
  if (reserved_ == MAP_FAILED) throw std::bad_alloc();
  rows_ = static_cast<char*>(reserved_) + -reinterpret_cast<uintptr_t>(reserved_) % kHugePage;
  if (mmap(rows_, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | flags, -1, 0) != rows_) {
    munmap(reserved_, reserved_bytes_);
    throw std::bad_alloc();
  }
  taken_ = reinterpret_cast<int64_t*>(rows_ + rows_bytes);
  row_of_ = reinterpret_cast<int32_t*>(rows_ + rows_bytes + 64);
  std::fill_n(row_of_, ids, kNoRow);
}

SharedRows::~SharedRows() { munmap(reserved_, reserved_bytes_); }

int64_t SharedRows::size() const {
  return std::min(__atomic_load_n(taken_, __ATOMIC_RELAXED), capacity_);
}

void SharedRows::add(int64_t id, const void* row) const {
  int32_t expected = kNoRow;
  if (size() == capacity_ ||
      !__atomic_compare_exchange_n(row_of_ + id, &expected, kBeingAdded, false, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED)) {
    return;
  }
  const int64_t index = __atomic_fetch_add(taken_, 1, __ATOMIC_RELAXED), start = index * row_bytes_;
  if (index >= capacity_) return;
  std::memcpy(rows_ + start, row, row_bytes_);
  __atomic_store_n(row_of_ + id, static_cast<int32_t>(index), __ATOMIC_RELEASE);

  // The row that fills one huge page prepares the next but one, where nobody is writing yet.
  const int64_t page = (start + row_bytes_) / kHugePage, prepared = (page + 1) * kHugePage;
  if (page > start / kHugePage && prepared + kHugePage <= capacity_ * row_bytes_) {
    take_huge_page(rows_ + prepared);
  }
}

}  // namespace fastcnn
