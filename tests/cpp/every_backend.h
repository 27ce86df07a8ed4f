#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <optional>
#include <tuple>

#include "core/fail.h"
#include "lm/backend/cpu/backend.h"
#include "lm/engine/device_selection.h"
#include "seeded_checkpoint.h"

namespace taut::testing {

/// Runs a test on every back end, instruction set and dtype. No instruction set means the GPU.
class EveryBackend : public ::testing::TestWithParam<std::tuple<std::optional<Isa>, DType>> {
 public:
  static auto cases() {
#ifdef __x86_64__
    constexpr std::array<std::optional<Isa>, 4> kTargets = {Isa::avx2, Isa::avx512, Isa::avx512_bf16, std::nullopt};
#else
    constexpr std::array<std::optional<Isa>, 3> kTargets = {Isa::neon, Isa::neon_dot, std::nullopt};
#endif
    return ::testing::Combine(::testing::ValuesIn(kTargets),
                              ::testing::Values(DType::float32, DType::bfloat16, DType::float16));
  }

  static std::string case_name(const ::testing::TestParamInfo<ParamType>& info) {
    const auto [isa, dtype] = info.param;
    std::string name = concat(isa ? name_of(*isa) : "cuda", "_", name_of(dtype));
    std::erase_if(name, [](char letter) { return letter == ' ' || letter == '-'; });
    return name;
  }

 protected:
  void SetUp() override {
    const std::optional<Isa> isa = std::get<0>(GetParam());
    if (!isa && !has_gpu()) GTEST_SKIP() << "no GPU";
    if (isa && std::ranges::count(supported_isas(), *isa) == 0) GTEST_SKIP() << "not this CPU";
  }

  static bool on_cpu() { return std::get<0>(GetParam()).has_value(); }

  static std::unique_ptr<lm::Backend> make_backend(bool int8_cache = false) {
    const auto [isa, dtype] = GetParam();
    const auto warn = [](const std::string& message) { ADD_FAILURE() << message; };
    const lm::BackendOptions options{dtype, 3, warn, int8_cache};
    return isa ? lm::cpu::make_backend(options, *isa) : lm::select_backend("cuda", {}, options);
  }

  /// About eight roundings to the type, each of half a unit in the last place, magnified by sharp attention.
  static double type_limit() {
    const DType dtype = std::get<1>(GetParam());
    return dtype == DType::float32 ? 1e-4 : dtype == DType::float16 ? 0x1p-8 : 0x1p-5;
  }
};

}  // namespace taut::testing
