#pragma once

#include "filters.h"
#include "texts.h"

namespace fastcnn {

// Writes the features, and the windows unless they are null: both [texts, total filters].
template <class T>
void pool_features(int64_t level, const Texts& texts, std::vector<Filters<T>> layers, T* features,
                   int32_t* windows);

}  // namespace fastcnn
