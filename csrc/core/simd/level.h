// One instruction set's kernels. The files below include nothing themselves and use no lambdas,
// so that the including file's target applies to all of their code and to nothing else.
namespace fastcnn::FASTCNN_LEVEL {
namespace {

#include "vector.h"

#include "adam.h"
#include "add_terms.h"
#include "convert.h"
#include "lrn.h"
#include "pool.h"
#include "pool_rows.h"
#include "project.h"
#include "relu_pool.h"
#include "score.h"
#include "transpose.h"

#ifdef __x86_64__
#include "screen.h"
constexpr Screen kScreenRoutines = {
    kLanes<float>, squared_length, quantize,         round_to_bfloat16, to_integers,
    to_floats,     pack<int32_t>,  project<int32_t>, shortlist,         score_candidates};
constexpr const Screen* kScreen = &kScreenRoutines;
#else
constexpr const Screen* kScreen = nullptr;
#endif

template <class T>
constexpr Kernels<T> kKernels = {
    kLanes<T>,
    transpose_matrices<T>,
    pack<T>,
    project<T>,
    pool<T>,
    score<T>,
    add_terms<T>,
    widen<T>,
    narrow<T>,
    lrn_forward<T>,
    lrn_backward<T>,
    relu_pool<T>,
    relu_pool_backward<T>,
};

}  // namespace

extern const LevelKernels kernels;
const LevelKernels kernels = {kScreen, kKernels<float>, kKernels<double>, adam_row, pool_rows};

}  // namespace fastcnn::FASTCNN_LEVEL
