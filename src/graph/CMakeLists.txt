taut_part(graph buckets.cpp cache.cpp explain.cpp replay_autotuner.cpp runtime.cpp settings.cpp stats.cpp)
target_link_libraries(taut_graph PUBLIC taut::core)

if(TAUT_CUDA OR TAUT_HIP)
  target_sources(taut_graph PRIVATE
    branches.cpp capture.cpp framework_capture.cpp gpu_runtime.cpp graph.cpp health.cpp pipeline.cpp runner.cpp)
  target_link_libraries(taut_graph PUBLIC taut::gpu)
else()
  target_sources(taut_graph PRIVATE no_gpu.cpp)
endif()

if(TAUT_HIP)
  taut_hip_kernels(taut_graph kernels.cu)
elseif(TAUT_CUDA)
  target_sources(taut_graph PRIVATE kernels.cu)
endif()
