// The run-time choice of instruction set.
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace fastcnn {

namespace portable {
extern const Level level;
}
namespace avx2 {
extern const Level level;
}
namespace avx512 {
extern const Level level;
}

const Level& level_at(int64_t level) {
  if (level == 0) return portable::level;
#ifdef __x86_64__
  if (level == 1 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2::level;
  }
  if (level == 2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return avx512::level;
  }
#endif
  throw std::invalid_argument("this processor lacks instruction-set level " +
                              std::to_string(level));
}

const Screen* screen_at(int64_t level) {
#ifdef __x86_64__
  if (level == 2 && !__builtin_cpu_supports("avx512vnni")) return nullptr;
#endif
  return level_at(level).screen;
}

}  // namespace fastcnn
