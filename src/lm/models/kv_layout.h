#pragma once

#include <vector>

#include "lm/backend/ops.h"

namespace taut::lm {

struct KvLayout {
  KvCacheSpec spec;
  std::vector<KvLayer> layers;  ///< For each attention sublayer.
};

/// Groups the attention layers of `model` so that the blocks of all groups have about the same size. Leaves the counts
/// of blocks and states 0.
KvLayout plan_kv_layout(const ModelSpec& model);

}  // namespace taut::lm
