#include "core/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include <array>

#include "core/fail.h"

namespace taut {

std::string_view name_of(Isa isa) {
  constexpr std::array kNames = {"NEON", "NEON dot", "AVX2", "AVX2 VNNI", "AVX-512", "AVX-512 VNNI", "AVX-512 bf16"};
  return kNames.at(static_cast<std::size_t>(isa));
}

std::vector<Isa> supported_isas() {
#ifdef __x86_64__
  std::vector<Isa> isas;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return isas;
  isas.push_back(Isa::avx2);
  // Not every compiler's __builtin_cpu_supports knows this one.
  unsigned features = 0;
  unsigned unused = 0;
  if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 && (features & bit_AVXVNNI) != 0) {
    isas.push_back(Isa::avx2_vnni);
  }
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw"))
    return isas;
  isas.push_back(Isa::avx512);
  if (!__builtin_cpu_supports("avx512vnni")) return isas;
  isas.push_back(Isa::avx512_vnni);
  if (__builtin_cpu_supports("avx512bf16")) isas.push_back(Isa::avx512_bf16);
  return isas;
#else
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) return {Isa::neon, Isa::neon_dot};
  return {Isa::neon};
#endif
}

Isa best_isa() {
  static const std::vector<Isa> isas = supported_isas();
  if (isas.empty()) fail("this CPU lacks AVX2, which Taut needs on x86-64");
  return isas.back();
}

}  // namespace taut
