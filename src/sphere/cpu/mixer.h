#pragma once

#include <memory>
#include <type_traits>

#include "core/isa.h"
#include "core/thread_pool.h"
#include "sphere/device.h"

namespace taut::sphere::cpu {

template <class T>
constexpr DType kDType = std::is_same_v<T, double> ? DType::float64 : DType::float32;

/// `dtype` is float32 or float64.
std::unique_ptr<Mixer> make_mixer(const WeightLayout& layout, DType dtype, Isa isa, ThreadPool& pool);

}  // namespace taut::sphere::cpu
