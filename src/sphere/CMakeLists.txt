taut_part(sphere
  basis.cpp entries.cpp grid.cpp names.cpp passes.cpp plan.cpp stencil.cpp table.cpp
  cpu/correlate.cpp cpu/device.cpp cpu/mixer.cpp)
target_link_libraries(taut_sphere PUBLIC taut::core)
# Whether a point lies in a support can depend on the last bit.
set_property(SOURCE basis.cpp grid.cpp table.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)

if(TAUT_CUDA)
  target_sources(taut_sphere PRIVATE
    cuda/blas_mixer.cpp cuda/device.cpp cuda/program.cpp cuda/copy.cu cuda/correlate.cu cuda/thin_mixer.cu)
  target_link_libraries(taut_sphere PRIVATE taut::gpu)
endif()
