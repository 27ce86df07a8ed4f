#pragma once

// Include before <hwy/foreach_target.h>. Highway is used as headers only: it compiles a file once for each target, and
// an Isa picks among the results. Binaries then need no libhwy, and tests can run every target in one process.

#include "core/isa.h"

#define HWY_IS_DEBUG_BUILD 0

#ifdef __x86_64__
// The compiler's baseline is always among Highway's targets, but holds no kernels.
#define HWY_BROKEN_TARGETS (~(HWY_AVX2 | HWY_AVX3 | HWY_SCALAR | HWY_EMU128))
#define HWY_COMPILE_ALL_ATTAINABLE
#define TAUT_SIMD_TARGET (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)
#define TAUT_SIMD_SELECT(isa, name) ((isa) < ::taut::Isa::avx512 ? N_AVX2::name : N_AVX3::name)
#else
#define HWY_BROKEN_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#define HWY_COMPILE_ONLY_STATIC
#define TAUT_SIMD_TARGET 1
#define TAUT_SIMD_SELECT(isa, name) (static_cast<void>(isa), HWY_NAMESPACE::name)
#endif
