// SSE2 on x86-64, NEON on Arm.
#ifdef __x86_64__
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/simd/kernels.h"

#define FASTCNN_LEVEL portable
#define FASTCNN_VECTOR_BYTES 16
#ifdef __aarch64__
#define FASTCNN_REGISTERS 32
#else
#define FASTCNN_REGISTERS 16
#endif
#include "level.h"
