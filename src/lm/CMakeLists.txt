file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
if(NOT TAUT_CUDA)
  list(FILTER sources EXCLUDE REGEX /backend/cuda/[^/]*$)
endif()
taut_part(lm ${sources})
target_link_libraries(taut_lm PUBLIC taut::core)
if(TAUT_CUDA)
  target_link_libraries(taut_lm PRIVATE taut::graph)
endif()

if(TAUT_SANITIZE MATCHES undefined)
  # Checking every pointer of these unrolled kernels takes minutes to compile, and ASan checks their accesses.
  set_property(SOURCE backend/cpu/group_gemm.cpp PROPERTY COMPILE_OPTIONS
                                                          -fno-sanitize=pointer-overflow,null,alignment,object-size)
endif()
