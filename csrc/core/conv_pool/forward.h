// The TextCNN's convolutions, ReLU and global max in one pass:
//   features[b, f] = relu(bias[f] + max over t of sum over j of <text[b, t + j], weights[f, j]>)
#pragma once

#include "core/conv_pool/filters.h"
#include "core/conv_pool/texts.h"

namespace fastcnn {

// `features` and `windows` are [texts, total filters]. A feature's window is the first t that gave
// its max, or -1 where ReLU gave 0, which never happens in a layer without it. `windows` may be
// null.
template <class T>
void conv_pool_forward(const Context& context, const Texts& texts, std::vector<Filters<T>> layers,
                       T* features, int32_t* windows);

}  // namespace fastcnn
