// The run-time choice of instruction set.
#include <stdexcept>
#include <string>

#include "core/simd/kernels.h"

namespace fastcnn {

namespace portable {
extern const LevelKernels kernels;
}
namespace avx2 {
extern const LevelKernels kernels;
}
namespace avx512 {
extern const LevelKernels kernels;
}

Level best_level() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Level::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Level::avx2;
#endif
  return Level::portable;
}

const LevelKernels& kernels_at(Level level) {
  if (level > best_level()) {
    throw std::invalid_argument("this processor lacks instruction-set level " +
                                std::to_string(static_cast<int>(level)));
  }
#ifdef __x86_64__
  if (level == Level::avx512) return avx512::kernels;
  if (level == Level::avx2) return avx2::kernels;
#endif
  return portable::kernels;
}

const Screen* screen_at(Level level) {
#ifdef __x86_64__
  if (level == Level::avx512 && !__builtin_cpu_supports("avx512vnni")) return nullptr;
#endif
  return kernels_at(level).screen;
}

}  // namespace fastcnn
