// The input of the convolutions: texts of ids, and the rows that the ids stand for.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "core/context.h"
#include "core/memory.h"

namespace fastcnn {

inline void check_ids(const int64_t* ids, int64_t count, int64_t rows) {
  uint64_t signs = 0;  // negative if an id is below 0 or above rows - 1; this pass vectorises
  for (int64_t i = 0; i < count; ++i) signs |= ids[i] | (uint64_t(rows - 1) - ids[i]);
  for (int64_t i = 0; signs >> 63 && i < count; ++i) {
    if (static_cast<uint64_t>(ids[i]) >= static_cast<uint64_t>(rows)) {
      throw std::out_of_range("id " + std::to_string(ids[i]) + " is outside the table's " +
                              std::to_string(rows) + " rows");
    }
  }
}

// The table [rows, dim] of the vectors that ids stand for.
struct Embeddings {
  const char* table;
  const char* static_table;  // null, or a second table whose rows are added to the first's
  Storage storage;
  int64_t rows, dim, row_bytes;
};

// A batch of ids [batch, length], with their embeddings.
struct Texts : Embeddings {
  const int64_t* ids;      // null for a float input, whose table has batch * length rows, in order
  const int64_t* lengths;  // by text; null if every text is `length` long
  int64_t batch, length;

  Texts(const Embeddings& embeddings, const int64_t* ids, const int64_t* lengths, int64_t batch,
        int64_t length)
      : Embeddings(embeddings), ids(ids), lengths(lengths), batch(batch), length(length) {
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

  // The id's slot. Branches only on a collision, because whether an id is new is unpredictable.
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

  Rows(const Context& context, const Embeddings& source, const std::vector<int64_t>& ids)
      : pointers(ids.size()) {
    const int64_t count = ids.size(), dim = source.dim, bytes = source.row_bytes;
    const bool in_place = source.storage == Storage::native && !source.static_table;
    if (count == 0) return;
    copies = Scratch((in_place ? 1 : 1 + count) * dim * sizeof(T));
    T* zeros = copies.as<T>();
    std::fill_n(zeros, dim, T(0));
    const Kernels<T>& kernels = context.kernels<T>();
    const Threads threads = context.threads.for_work(in_place ? 0 : count * dim);
    threads.run_ranges(count, 256, [&](int64_t begin, int64_t end) {
      std::vector<T> addend(source.static_table ? dim : 0);
      for (int64_t i = begin; i < end; ++i) {
        if (ids[i] == kOutside) {
          pointers[i] = zeros;
        } else if (in_place) {
          pointers[i] = reinterpret_cast<const T*>(source.table + ids[i] * bytes);
        } else {
          if (i + 8 < end && ids[i + 8] != kOutside) {
            __builtin_prefetch(source.table + ids[i + 8] * bytes);
            if (source.static_table) __builtin_prefetch(source.static_table + ids[i + 8] * bytes);
          }
          T* copy = zeros + (1 + i) * dim;
          pointers[i] = copy;
          kernels.widen(source.table + ids[i] * bytes, source.storage, dim, copy);
          if (!source.static_table) continue;
          kernels.widen(source.static_table + ids[i] * bytes, source.storage, dim, addend.data());
          for (int64_t d = 0; d < dim; ++d) copy[d] += addend[d];
        }
      }
    });
  }
};

}  // namespace fastcnn
