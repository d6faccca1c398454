// The input of the convolutions: texts of ids, and the rows that the ids stand for.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "tensors.h"
#include "threads.h"

namespace fastcnn {

inline void check_ids(const int64_t* ids, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i) {
    if (static_cast<uint64_t>(ids[i]) >= static_cast<uint64_t>(rows)) {
      throw std::out_of_range("id " + std::to_string(ids[i]) + " is outside the table's " +
                              std::to_string(rows) + " rows");
    }
  }
}

// A float input [B, L, D] is a table of B * L rows, read in order.
struct Texts {
  const int64_t* ids;
  const int64_t* lengths;
  const char *table, *static_table;
  Storage storage;
  int64_t batch, length, rows, dim, row_bytes;

  Texts(const std::optional<Tensor>& id_tensor, const Tensor& table_tensor,
        const std::optional<Tensor>& static_tensor, const std::optional<Tensor>& length_tensor)
      : ids(read<int64_t>(id_tensor)),
        lengths(read<int64_t>(length_tensor)),
        table(read<char>(table_tensor)),
        static_table(read<char>(static_tensor)),
        storage(storage_of(table_tensor)),
        batch((id_tensor ? *id_tensor : table_tensor).size(0)),
        length((id_tensor ? *id_tensor : table_tensor).size(1)),
        rows(id_tensor ? table_tensor.size(0) : batch * length),
        dim(table_tensor.size(table_tensor.dim() - 1)),
        row_bytes(dim * table_tensor.element_size()) {
    if (length > 1 << 30) {  // windows are numbered in int32
      throw std::length_error("a text of " + std::to_string(length) + " positions is over 2^30");
    }
    if (ids) check_ids(ids, batch * length, rows);
    for (int64_t b = 0; lengths && b < batch; ++b) {
      if (lengths[b] < 0) {
        throw std::invalid_argument("lengths holds the negative value " +
                                    std::to_string(lengths[b]));
      }
    }
  }

  int64_t id(int64_t text, int64_t position) const {
    const int64_t at = text * length + position;
    return ids ? ids[at] : at;
  }

  // Whether a position has the vector of the one before it.
  bool repeats(int64_t text, int64_t position) const {
    const int64_t at = text * length + position;
    if (ids) return ids[at] == ids[at - 1];
    return std::memcmp(table + at * row_bytes, table + (at - 1) * row_bytes, row_bytes) == 0;
  }
};

// The id of the zero vector that lies outside a text.
constexpr int64_t kOutside = -1;

// Numbers distinct ids 0, 1, ... ("slots") in order of appearance.
class Slots {
 public:
  std::vector<int64_t> ids;

  // `most` bounds the number of distinct ids.
  explicit Slots(int64_t most) {
    while ((int64_t{1} << (64 - shift_)) < 2 * most) --shift_;
    buckets_.assign(size_t{1} << (64 - shift_), -1);
    ids.reserve(most);
  }

  int32_t of(int64_t id) {
    for (size_t at = (static_cast<uint64_t>(id) * 0x9E3779B97F4A7C15) >> shift_;; ++at) {
      int32_t& slot = buckets_[at & (buckets_.size() - 1)];
      if (slot < 0) {
        slot = static_cast<int32_t>(ids.size());
        ids.push_back(id);
      }
      if (ids[slot] == id) return slot;
    }
  }

 private:
  int shift_ = 60;
  std::vector<int32_t> buckets_;
};

// The vectors of some ids: pointers into the table where it can be read as it is, else copies.
template <class T>
struct Rows {
  std::vector<const T*> pointers;
  Scratch copies;

  Rows() = default;

  Rows(const Kernels<T>& kernels, const Texts& texts, const std::vector<int64_t>& ids)
      : pointers(ids.size()) {
    const int64_t count = ids.size(), dim = texts.dim, bytes = texts.row_bytes;
    const bool in_place = texts.storage == Storage::native && !texts.static_table;
    if (count == 0) return;
    copies = Scratch((in_place ? 1 : 1 + count) * dim * sizeof(T));
    T* zeros = copies.as<T>();
    std::fill_n(zeros, dim, T(0));
    run_ranges(
        count, 256, in_place ? 1 : threads_for(count * dim), [&](int64_t begin, int64_t end) {
          std::vector<T> addend(texts.static_table ? dim : 0);
          for (int64_t i = begin; i < end; ++i) {
            if (ids[i] == kOutside) {
              pointers[i] = zeros;
            } else if (in_place) {
              pointers[i] = reinterpret_cast<const T*>(texts.table + ids[i] * bytes);
            } else {
              T* copy = zeros + (1 + i) * dim;
              pointers[i] = copy;
              kernels.widen(texts.table + ids[i] * bytes, texts.storage, dim, copy);
              if (!texts.static_table) continue;
              kernels.widen(texts.static_table + ids[i] * bytes, texts.storage, dim, addend.data());
              for (int64_t d = 0; d < dim; ++d) copy[d] += addend[d];
            }
          }
        });
  }
};

}  // namespace fastcnn
