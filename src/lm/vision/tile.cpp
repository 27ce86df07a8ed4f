#include "lm/vision/tile.h"

#include <array>
#include <cstring>
#include <span>

namespace taut::lm::vision {
namespace {

std::uint64_t folded_product(std::uint64_t a, std::uint64_t b) {
  const __uint128_t product = static_cast<__uint128_t>(a) * b;
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
}

}  // namespace

std::uint64_t hash_tile(const Tile& tile, std::uint64_t key) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  std::uint64_t state = folded_product(key, kGoldenRatio);
  const auto absorb = [&](std::array<std::uint64_t, 2> words) {
    state = folded_product(words[0] ^ key, words[1] ^ state);
  };
  auto bytes =
      tile.embeddings.empty() ? std::as_bytes(tile.pixels.pixels().rgb) : std::as_bytes(std::span(tile.embeddings));
  absorb({static_cast<std::uint64_t>(tile.grid.columns), bytes.size()});
  std::array<std::uint64_t, 2> words{};
  for (; bytes.size() > sizeof(words); bytes = bytes.subspan(sizeof(words))) {
    std::memcpy(words.data(), bytes.data(), sizeof(words));
    absorb(words);
  }
  std::memcpy(words.data(), bytes.data(), bytes.size());
  absorb(words);
  return state;
}

}  // namespace taut::lm::vision
