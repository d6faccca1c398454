// A hash table from 64-bit keys to ids.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fastcnn {

// Open addressing with linear probing, at most half full.
class IdTable {
 public:
  static constexpr int32_t kAbsent = -2;

  explicit IdTable(size_t expected) {
    while ((size_t{1} << (64 - shift_)) < 2 * expected) --shift_;
    slots_.resize(size_t{1} << (64 - shift_));
  }

  // `same` tells apart entries whose keys collide.
  template <class Same>
  int32_t find(uint64_t key, Same same) const {
    for (size_t i = home(key);; i = (i + 1) & (slots_.size() - 1)) {
      const Slot& slot = slots_[i];
      if (slot.id == kAbsent || (slot.key == key && same(slot.id))) return slot.id;
    }
  }

  void prefetch(uint64_t key) const { __builtin_prefetch(&slots_[home(key)]); }

  void insert(uint64_t key, int32_t id) {
    if (++count_ * 2 > slots_.size()) {
      std::vector<Slot> old(slots_.size() * 2);
      old.swap(slots_);
      --shift_;
      for (const Slot& slot : old) {
        if (slot.id != kAbsent) place(slot);
      }
    }
    place({key, id});
  }

 private:
  struct __attribute__((packed, aligned(4))) Slot {
    uint64_t key = 0;
    int32_t id = kAbsent;
  };

  size_t home(uint64_t key) const { return (key * 0x9E3779B97F4A7C15ull) >> shift_; }

  void place(const Slot& slot) {
    size_t i = home(slot.key);
    while (slots_[i].id != kAbsent) i = (i + 1) & (slots_.size() - 1);
    slots_[i] = slot;
  }

  std::vector<Slot> slots_;
  int shift_ = 60;
  size_t count_ = 0;
};

}  // namespace fastcnn
