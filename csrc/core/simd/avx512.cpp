#ifdef __x86_64__
// Headers come first: their inline functions are shared, and must stay on the baseline.
#include <immintrin.h>

#include "core/simd/kernels.h"

#ifdef __clang__
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")
#endif

#define FASTCNN_LEVEL avx512
#define FASTCNN_VECTOR_BYTES 64
#define FASTCNN_REGISTERS 32
#include "level.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
