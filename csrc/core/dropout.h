// Dropout's mask, from the very random numbers that PyTorch's `bernoulli_` would draw. PyTorch
// takes them one call at a time and branches on each. Here whole blocks of them are vectorised.
#pragma once

#include <cstdint>

namespace fastcnn {

// The state of the Mersenne Twister MT19937.
struct Twister {
  static constexpr int kWords = 624;
  uint32_t words[kWords];
  int used;  // how many of them have been drawn
};

// Sets each of `count` items to `kept` with the probability `keep`, and otherwise to 0. `Bits` is
// the unsigned integer as wide as the mask's floating type.
template <class Bits>
void draw_mask(Twister& twister, double keep, Bits kept, int64_t count, Bits* mask);

}  // namespace fastcnn
