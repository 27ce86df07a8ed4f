#pragma once

#include <span>

#include "lm/engine/request.h"
#include "lm/vision/encoder.h"

namespace taut::lm::vision {

/// Checks that the images' tiles fill the image tokens, and assigns them in order. `encoder` runs only when the
/// scheduler needs a tile's embeddings, and outlives the result.
Prompt make_prompt(const Preprocessor& preprocessor, Encoder& encoder, std::span<const Token> tokens,
                   std::span<const Image> images, bool uses_mrope);

}  // namespace taut::lm::vision
