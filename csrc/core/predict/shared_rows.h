// A table that gains rows as ids are first seen, shared by threads and by forked processes.
//
// Nobody ever waits for anybody. A row is copied in whole before it is announced, and whoever finds
// none computes a private one. So a process killed at any point costs the others at most the
// keeping of the rows that it was copying.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastcnn {

class SharedRows {
 public:
  // Reserves addresses for `capacity` rows. Memory is taken only as they are added.
  SharedRows(int64_t ids, int64_t capacity, int64_t row_bytes);
  SharedRows(const SharedRows&) = delete;
  ~SharedRows();

  // Keeps a copy as the row of `id`, unless that has one or the table is full.
  void add(int64_t id, const void* row) const;

  const void* rows() const { return rows_; }
  // By id: its row, or a negative number. To be read with acquire ordering.
  const int32_t* row_of() const { return row_of_; }
  int64_t size() const;

 private:
  const int64_t capacity_, row_bytes_;
  size_t reserved_bytes_;
  void* reserved_;
  char* rows_;
  int64_t* taken_;  // rows handed out, which may run past the capacity
  int32_t* row_of_;
};

}  // namespace fastcnn
