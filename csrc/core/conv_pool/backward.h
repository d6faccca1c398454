// The gradients of `conv_pool_forward`, from the winning windows alone. Every gradient row is a
// weighted sum of other rows, made by one task in a fixed order, so the result is deterministic.
#pragma once

#include "core/conv_pool/winners.h"

namespace fastcnn {

// The table's gradient as `rows` [winners.count_trained(), dim], for `winners.trained_ids()`.
template <class T>
void sparse_table_gradient(const Winners<T>& winners, T* rows);

// The table's gradient in the table's own shape and storage. If `mapped`, `gradient` lies in a
// private anonymous mapping: see `clear_mapping`.
template <class T>
void dense_table_gradient(const Winners<T>& winners, void* gradient, bool mapped);

// `weight_grads` has an entry for each layer, shaped like its weights, and `bias_grad` is
// [total filters]. Those that are null are not computed.
template <class T>
void filter_gradients(const Winners<T>& winners, std::vector<T*> weight_grads, T* bias_grad);

}  // namespace fastcnn
