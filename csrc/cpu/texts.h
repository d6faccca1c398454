// The input of the convolutions: texts of ids, and the rows that the ids stand for.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "tensors.h"
#include "threads.h"

namespace fastcnn {

inline void check_ids(const int64_t* ids, int64_t count, int64_t rows) {
  uint64_t signs = 0;  // a first pass that vectorises
  for (int64_t i = 0; i < count; ++i) signs |= ids[i] | (uint64_t(rows - 1) - ids[i]);
  for (int64_t i = 0; signs >> 63 && i < count; ++i) {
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
    if (ids) check_ids(ids, batch * length, rows);
    for (int64_t b = 0; lengths && b < batch; ++b) {
      if (lengths[b] < 0) {
        throw std::invalid_argument("lengths holds the negative value " +
                                    std::to_string(lengths[b]));
      }
    }
  }

  int64_t length_of(int64_t text) const {
    return lengths ? std::min(lengths[text], length) : length;
  }

  int64_t id(int64_t text, int64_t position) const {
    const int64_t at = text * length + position;
    return ids ? ids[at] : at;
  }

  // Whether a position has the vector of the one before it.
  bool repeats(int64_t text, int64_t position) const {
    const int64_t at = text * length + position;
    if (ids) return ids[at] == ids[at - 1];
    const char *row = table + at * row_bytes, *previous = row - row_bytes;
    // The first bytes nearly always decide, and without a call many rows are fetched at once.
    return std::memcmp(row, previous, 2) == 0 && std::memcmp(row, previous, row_bytes) == 0;
  }
};

// The id of the zero vector that lies outside a text.
constexpr int64_t kOutside = -1;

// Numbers distinct ids 0, 1, ... ("slots") in order of appearance.
class Slots {
 public:
  // For up to `most` lookups in a table of `rows`, besides those of kOutside.
  Slots(int64_t most, int64_t rows) {
    most = std::min(most, rows) + 1;
    // A small table's ids are their own hashes, and never collide.
    const bool exact = rows < 8 * most;
    while ((int64_t{1} << (64 - shift_)) < (exact ? rows + 1 : 3 * most)) --shift_;
    multiplier_ = exact ? uint64_t{1} << shift_ : 0x9E3779B97F4A7C15;
    mask_ = ~uint64_t{0} >> shift_;
    memory_ = Scratch((most + 1) * sizeof(int64_t) + (mask_ + 1) * sizeof(uint32_t));
    ids_ = memory_.as<int64_t>();
    buckets_ = reinterpret_cast<uint32_t*>(ids_ + most + 1);
    std::fill_n(buckets_, mask_ + 1, kEmpty);
  }

  // Branches only on a collision: whether an id is new is unpredictable.
  int32_t of(int64_t id) {
    ids_[count_] = id;
    for (uint64_t at = static_cast<uint64_t>(id) * multiplier_ >> shift_;; at = (at + 1) & mask_) {
      const uint32_t slot = std::min(buckets_[at], count_);
      if (ids_[slot] != id) continue;
      count_ += slot == count_;
      return buckets_[at] = slot;
    }
  }

  std::vector<int64_t> ids() const { return {ids_, ids_ + count_}; }

 private:
  static constexpr uint32_t kEmpty = ~0u;
  int shift_ = 60;
  uint64_t multiplier_, mask_;
  uint32_t count_ = 0;
  Scratch memory_;
  int64_t* ids_;
  uint32_t* buckets_;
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
              if (i + 8 < end && ids[i + 8] != kOutside) {
                __builtin_prefetch(texts.table + ids[i + 8] * bytes);
                if (texts.static_table) __builtin_prefetch(texts.static_table + ids[i + 8] * bytes);
              }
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
