#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "lm/models/model_spec.h"
#include "seeded_tensors.h"
#include "taut/lm.h"

namespace taut::testing {

struct Shape {
  std::string family;
  int hidden;
  int inner;
  int heads;
  int kv_heads;
  int head_dim;
  int vocab;
  int window = 0;  ///< Of the second layer; 0 for none.

  auto operator<=>(const Shape&) const = default;
};

/// How the matrices are held. With zero_points the layers are stored as asymmetric GPTQ; otherwise the file holds
/// floats, and the plain decoder uses what the quantiser makes of them.
enum class Storage { floats, int8, int4, zero_points };

/// What an image changes in a prompt.
struct ImageInput {
  int first = 0;
  std::vector<float> rows;              ///< The embeddings of the slots from `first` on.
  std::vector<lm::Position> positions;  ///< Of every slot.
  std::vector<std::uint8_t> axes;       ///< That each frequency follows.
};

/// A two-layer checkpoint in a temporary folder, with a plain double-precision decoder to compare against.
class SeededCheckpoint : public SeededTensors {
 public:
  /// With `mixed`, 8-bit matrices are quantised as on a CPU, after apply_hadamard().
  explicit SeededCheckpoint(Shape shape, Storage storage = Storage::floats, bool mixed = false);

  /// What Taut reads from the files.
  lm::ModelSpec load_model(lm::Weights& weights) const;

  [[nodiscard]] std::vector<lm::Token> prompt(int length) const;
  [[nodiscard]] std::vector<double> logits(std::span<const lm::Token> prompt, const ImageInput& image = {}) const;

 private:
  using History = std::vector<Vector>;

  void write();
  [[nodiscard]] Vector decode(std::span<const lm::Token> prompt, const ImageInput& image) const;
  [[nodiscard]] Vector rotated(const std::string& prefix, const Vector& input, int position,
                               const ImageInput& image) const;
  [[nodiscard]] Vector attend(const Vector& queries, const History& keys, const History& values, int window) const;

  Shape shape_;
  Storage storage_;
  bool mixed_;
};

double relative_error(std::span<const float> actual, std::span<const double> expected);

bool has_gpu();

/// For two threads.
lm::LoadOptions load_options(std::string device, int context, int prefill_chunk);

}  // namespace taut::testing
