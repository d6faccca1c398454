#include "core/dropout.h"

#include <algorithm>
#include <cmath>

namespace fastcnn {
namespace {

constexpr int kWords = Twister::kWords, kMiddle = 397;

uint32_t twisted(uint32_t word, uint32_t next, uint32_t middle) {
  const uint32_t joined = (word & 0x80000000) | (next & 0x7FFFFFFF);
  return middle ^ (joined >> 1) ^ (-(next & 1) & 0x9908B0DF);
}

// In three loops, so that no index wraps and the compiler can vectorise them.
void renew(uint32_t* words) {
  constexpr int kRest = kWords - kMiddle, kLast = kWords - 1;
  for (int i = 0; i < kRest; ++i) words[i] = twisted(words[i], words[i + 1], words[i + kMiddle]);
  for (int i = kRest; i < kLast; ++i) words[i] = twisted(words[i], words[i + 1], words[i - kRest]);
  words[kLast] = twisted(words[kLast], words[0], words[kMiddle - 1]);
}

uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9D2C5680;
  word ^= (word << 15) & 0xEFC60000;
  return word ^ (word >> 18);
}

void draw_words(Twister& twister, int count, uint32_t* out) {
  while (count > 0) {
    if (twister.used == kWords) renew(twister.words), twister.used = 0;
    const int taken = std::min(count, kWords - twister.used);
    out = std::copy_n(twister.words + twister.used, taken, out);
    twister.used += taken, count -= taken;
  }
}

}  // namespace

template <class Bits>
void draw_mask(Twister& twister, double keep, Bits kept, int64_t count, Bits* mask) {
  // An item is kept if 53 random bits are below `limit`: 21 of one word, then all 32 of the next.
  const uint64_t limit = std::ceil(std::ldexp(keep, 53));
  const int32_t high_limit = limit >> 32;
  constexpr int64_t kBlock = 1024;
  for (int64_t first = 0; first < count; first += kBlock) {
    Bits* const block = mask + first;
    const int size = std::min(kBlock, count - first);
    uint32_t words[2 * kBlock];
    draw_words(twister, 2 * size, words);
    const auto high = [&](int i) -> int32_t { return tempered(words[2 * i]) & 0x1FFFFF; };
    int ties = 0;
    for (int i = 0; i < size; ++i) {
      block[i] = high(i) < high_limit ? kept : 0;
      ties += high(i) == high_limit;
    }
    for (int i = 0; ties && i < size; ++i) {  // the second word decides once in two million
      if (high(i) == high_limit && tempered(words[2 * i + 1]) < uint32_t(limit)) block[i] = kept;
    }
  }
}

template void draw_mask(Twister&, double, uint16_t, int64_t, uint16_t*);
template void draw_mask(Twister&, double, uint32_t, int64_t, uint32_t*);
template void draw_mask(Twister&, double, uint64_t, int64_t, uint64_t*);

}  // namespace fastcnn
