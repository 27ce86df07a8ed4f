#pragma once

#include <string_view>
#include <vector>

namespace taut {

/// The instruction sets that CPU kernels are compiled for.
enum class Isa { neon, neon_dot, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16 };

/// Whether one instruction adds four products of bytes to each 32-bit sum.
constexpr bool has_byte_dot(Isa isa) { return isa != Isa::neon && isa != Isa::avx2 && isa != Isa::avx512; }

std::string_view name_of(Isa isa);

/// Those that this CPU runs, slowest first.
std::vector<Isa> supported_isas();

/// Throws Error if there is none.
Isa best_isa();

}  // namespace taut
