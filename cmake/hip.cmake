# Host code stays with the C++ compiler, and hipcc gets only the kernels: CMake's HIP language rejects Debian's ROCm.
if(TAUT_CUDA)
  message(FATAL_ERROR "Taut: choose one of TAUT_CUDA and TAUT_HIP")
endif()
set(TAUT_HIP_ARCHITECTURES gfx1030 CACHE STRING "AMD architectures")
set(rocm ENV ROCM_PATH /opt/rocm)
find_program(TAUT_HIPCC hipcc HINTS ${rocm} PATH_SUFFIXES bin REQUIRED)
find_library(TAUT_HIP_LIBRARY amdhip64 HINTS ${rocm} PATH_SUFFIXES lib REQUIRED)
find_path(TAUT_HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm} PATH_SUFFIXES include REQUIRED)
include_directories(SYSTEM ${TAUT_HIP_INCLUDE_DIR})
add_compile_definitions(TAUT_HIP=1 __HIP_PLATFORM_AMD__)

function(taut_hip_kernels target source)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
  list(TRANSFORM TAUT_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
    COMMAND ${TAUT_HIPCC} ${architectures} -std=c++20 -O2 -fPIC -DTAUT_HIP=1 -I${PROJECT_SOURCE_DIR}/src
            -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object})
  target_sources(${target} PRIVATE ${object})
endfunction()
