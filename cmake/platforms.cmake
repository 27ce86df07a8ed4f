# -DPLATFORM=NAME settles the GPU back end and its architecture, and installs lib/ and python/ inside the build directory.

set(cuda_architecture_orin 87)
set(cuda_architecture_3060 86)
set(cuda_architecture_a800 80)
set(cuda_architecture_h100 90a-real)
set(platforms orin 3060 a800 h100 rocm cpu)

list(JOIN platforms ", " known)
set(PLATFORM "" CACHE STRING "The hardware to build for: ${known}")
if(PLATFORM STREQUAL "")
  return()
endif()

# Comes before any error, since CMake tells only on its first run whether the prefix is the default.
if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
  set(CMAKE_INSTALL_PREFIX ${PROJECT_BINARY_DIR}/install CACHE PATH "Where to install" FORCE)
endif()
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where the libraries are installed")

if(NOT PLATFORM IN_LIST platforms)
  message(FATAL_ERROR "Taut: unknown PLATFORM '${PLATFORM}'. The known ones are: ${known}")
endif()

# Bypasses the cache, so that one platform leaves nothing behind for the next.
function(taut_platform_sets name value)
  if(DEFINED ${name} AND NOT "${${name}}" STREQUAL value)
    message(FATAL_ERROR "Taut: PLATFORM=${PLATFORM} means ${name}=${value}, but that is set to ${${name}}. "
                        "Leave out one of the two, and use a new build directory.")
  endif()
  set(${name} ${value} PARENT_SCOPE)
endfunction()

if(DEFINED cuda_architecture_${PLATFORM})
  taut_platform_sets(TAUT_CUDA ON)
  taut_platform_sets(TAUT_CUDA_ARCHITECTURES ${cuda_architecture_${PLATFORM}})
else()
  taut_platform_sets(TAUT_CUDA OFF)
endif()
if(PLATFORM STREQUAL rocm)
  taut_platform_sets(TAUT_HIP ON)
else()
  taut_platform_sets(TAUT_HIP OFF)
endif()

set(python_by_default ON)
