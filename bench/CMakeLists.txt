add_executable(answer answer.cpp)
taut_internal(answer)
target_link_libraries(answer PRIVATE taut::lm)

if(TAUT_CUDA OR TAUT_HIP)
  add_executable(graph_launch graph_launch.cpp)
  taut_internal(graph_launch)
  target_link_libraries(graph_launch PRIVATE taut::graph)
endif()
