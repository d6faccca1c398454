// Single numbers in the two 16-bit formats. Conversions round to nearest, and ties to even.
#pragma once

#include <cstdint>
#include <cstring>

namespace fastcnn {

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float float_from(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The upper half of a float.
struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    const uint32_t wide = bits_of(value), rounded = wide + 0x7FFF + ((wide >> 16) & 1);
    const bool nan = (wide & 0x7FFFFFFF) > 0x7F800000;
    bits = (nan ? 0x7FC00000 : rounded) >> 16;
  }

  explicit operator float() const { return float_from(uint32_t{bits} << 16); }
};

// IEEE binary16: a sign, 5 bits of exponent and 10 of fraction.
struct Half {
  uint16_t bits;

  explicit Half(float value) {
    const uint32_t wide = bits_of(value) & 0x7FFFFFFF;
    const float size = float_from(wide);
    if (size < 0x1p-14f) {
      // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the sum rounds for us.
      bits = bits_of(size + 0.5f) - bits_of(0.5f);
    } else if (size < 0x1p16f) {
      bits = (wide - kBiasGap + 0xFFF + ((wide >> 13) & 1)) >> 13;
    } else {
      bits = size == size ? 0x7C00 : 0x7E00;  // infinity or NaN
    }
    bits |= bits_of(value) >> 16 & 0x8000;
  }

  explicit operator float() const {
    const uint32_t size = bits & 0x7FFF;
    const uint32_t wide = size < 0x0400   ? bits_of(size * 0x1p-24f)
                          : size < 0x7C00 ? (size << 13) + kBiasGap
                                          : (size << 13) | 0x7F800000;
    return float_from(wide | (bits & 0x8000u) << 16);
  }

 private:
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;  // between the formats' exponents
};

}  // namespace fastcnn
