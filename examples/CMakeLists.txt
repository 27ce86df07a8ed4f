# Also builds alone, against an installed Taut.
cmake_minimum_required(VERSION 3.22...4.4)
project(taut_examples LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(NOT TARGET taut::lm)
  find_package(taut REQUIRED)
endif()

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE taut::lm)

add_executable(smooth_sphere smooth_sphere.cpp)
target_link_libraries(smooth_sphere PRIVATE taut::sphere)

if(TARGET CUDA::cudart_static)
  add_executable(graph_replay graph_replay.cpp)
  target_link_libraries(graph_replay PRIVATE taut::graph CUDA::cudart_static)
endif()
