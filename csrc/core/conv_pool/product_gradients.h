// Both gradients as bfloat16 products. Summed by filter tap and token, the winners' gradients are a
// matrix G [taps, slots]. Then
//   the filters' gradient [taps, dim]  = G   * embeddings [slots, dim]
//   the table's gradient  [slots, dim] = G^T * filters [taps, dim]
// Most of G is zero, so this pays only where a large batch has few distinct tokens.
#pragma once

#include "core/conv_pool/narrow_operands.h"

namespace fastcnn {

template <class T>
struct Winners;

class ProductGradients {
 public:
  // Nothing where the weighted sums of backward.h are faster, or more precision is wanted.
  static std::optional<ProductGradients> where_faster(const Winners<float>& winners);

  // Writes the rows of the trained slots: at their ids if `dense`, and else one after another.
  void table_gradient(const Winners<float>& winners, float* out, bool dense) const;

  // Writes those of `weight_grads` that are not null.
  void weight_gradients(const Winners<float>& winners,
                        const std::vector<float*>& weight_grads) const;

 private:
  NarrowMatrix sums_, embeddings_, filters_;
};

}  // namespace fastcnn
