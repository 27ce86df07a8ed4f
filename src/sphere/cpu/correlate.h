#pragma once

#include <cstddef>

#include "core/isa.h"

namespace taut::sphere::cpu {

/// Outputs are computed in blocks of at most this many, so rows need that much slack.
constexpr int kCorrelationBlock = 64;

/// out[plane][m] += sum over j of taps[j * tap_pitch + plane] * input[m + j], for m below `length`.
template <class T>
struct Taps {
  const T* input;
  const T* taps;
  std::size_t tap_pitch;
  int count;
  int planes;
  T* out;
  std::size_t out_pitch;
  int length;
};

void add_taps(Isa isa, const Taps<float>& taps);
void add_taps(Isa isa, const Taps<double>& taps);

}  // namespace taut::sphere::cpu
