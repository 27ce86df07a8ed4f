# Enables the CUDA language with a host compiler that nvcc supports, or fails with the compiler to install.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  if(NOT TAUT_NVCC)
    message(FATAL_ERROR "Taut: the CUDA back end needs nvcc, which was not found. Install the CUDA toolkit 12.6 or "
                        "later and add nvcc to PATH, or build for the CPU with -DTAUT_CUDA=OFF and no PLATFORM.")
  endif()
  set(CMAKE_CUDA_COMPILER ${TAUT_NVCC} CACHE FILEPATH "CUDA compiler" FORCE)
endif()

# Compiles a C++20 source with nvcc and the host compiler `host_compiler`, or with nvcc's default if that is empty.
# Sets `error_variable` to nvcc's diagnostics, or to "" on success.
function(taut_probe_nvcc host_compiler error_variable)
  if(CMAKE_CUDA_COMPILER)
    set(command ${CMAKE_CUDA_COMPILER})
  else()
    separate_arguments(command UNIX_COMMAND "$ENV{CUDACXX}")
  endif()
  if(host_compiler)
    list(APPEND command -ccbin ${host_compiler})
  endif()
  separate_arguments(flags UNIX_COMMAND "${cuda_flags}")
  execute_process(COMMAND ${command} ${flags} -std=c++20 -c ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/host_compiler_probe.cu
                          -o ${PROJECT_BINARY_DIR}/CMakeFiles/host_compiler_probe.o
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    set(${error_variable} "" PARENT_SCOPE)
  else()
    string(SUBSTRING "${output}" 0 1000 output)
    set(${error_variable} "${output}(exit status: ${status})" PARENT_SCOPE)
  endif()
endfunction()

# Sets CMAKE_CUDA_HOST_COMPILER, unless the user has specified a host compiler. That one is verified and never replaced.
function(taut_select_cuda_host_compiler)
  if(DEFINED CMAKE_CUDA_FLAGS)
    set(cuda_flags "${CMAKE_CUDA_FLAGS}")
  else()
    set(cuda_flags "$ENV{CUDAFLAGS}")
  endif()
  set(host_compiler "")
  set(is_user_specified ON)
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(host_compiler $ENV{CUDAHOSTCXX})
  elseif(CMAKE_CUDA_HOST_COMPILER)
    set(host_compiler ${CMAKE_CUDA_HOST_COMPILER})
  elseif(NOT "${cuda_flags} $ENV{CUDACXX} $ENV{NVCC_PREPEND_FLAGS} $ENV{NVCC_APPEND_FLAGS}" MATCHES "-ccbin|--compiler-bindir"
         AND NOT DEFINED ENV{NVCC_CCBIN})
    set(is_user_specified OFF)
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
      set(host_compiler ${CMAKE_CXX_COMPILER})
    endif()
  endif()

  taut_probe_nvcc("${host_compiler}" first_error)
  set(error "${first_error}")
  set(max_version "")
  if(first_error MATCHES "gcc versions later than ([0-9]+)")
    set(max_version ${CMAKE_MATCH_1})
  endif()
  if(error AND NOT is_user_specified AND NOT CMAKE_CROSSCOMPILING)
    # The system's default comes last, after the versioned names of Debian, Fedora and RHEL in descending order.
    set(names g++ /usr/bin/g++)
    if(max_version GREATER_EQUAL 11)
      foreach(version RANGE 11 ${max_version})
        list(PREPEND names g++-${version} /opt/rh/gcc-toolset-${version}/root/usr/bin/g++)
      endforeach()
    endif()
    foreach(name IN LISTS names)
      unset(host_compiler)
      find_program(host_compiler ${name} NO_CACHE)
      if(host_compiler)
        taut_probe_nvcc(${host_compiler} error)
      endif()
      if(NOT error)
        break()
      endif()
    endforeach()
  endif()

  if(error AND max_version)
    message(FATAL_ERROR "Taut: nvcc supports GCC ${max_version} at most as its host compiler. Install g++-${max_version}, "
                        "and set CUDAHOSTCXX to its path if it is not on PATH or another host compiler is specified. "
                        "To build for the CPU only, pass -DTAUT_CUDA=OFF and no PLATFORM. nvcc reported:\n ${first_error}")
  elseif(error)
    message(FATAL_ERROR "Taut: nvcc cannot compile C++20. Install the CUDA toolkit 12.6 or later and g++-11 or a later "
                        "version that it supports, and set CUDAHOSTCXX to that compiler's path. "
                        "To build for the CPU only, pass -DTAUT_CUDA=OFF and no PLATFORM. nvcc reported:\n ${first_error}")
  elseif(host_compiler AND NOT is_user_specified)
    message(STATUS "Taut: nvcc's host compiler is ${host_compiler}")
    set(CMAKE_CUDA_HOST_COMPILER ${host_compiler} CACHE FILEPATH "nvcc's host compiler" FORCE)
  endif()
endfunction()

# Later GPUs compile one of the PTX versions. An older CMake rejects "90a" until the language is enabled.
set(architectures 80 90a-real 90-virtual)
if(CMAKE_CUDA_ARCHITECTURES)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
endif()
if(NOT DEFINED TAUT_CUDA_ARCHITECTURES)
  set(TAUT_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures to compile for")
endif()

# CMake fixes the host compiler when a build directory first enables the language.
if(NOT CMAKE_CUDA_COMPILER_LOADED AND NOT TAUT_CUDA_LANGUAGE_CONFIGURED)
  taut_select_cuda_host_compiler()
endif()
enable_language(CUDA)
set(TAUT_CUDA_LANGUAGE_CONFIGURED ON CACHE INTERNAL "")
set(CMAKE_CUDA_ARCHITECTURES ${TAUT_CUDA_ARCHITECTURES})
find_package(CUDAToolkit 12.6 REQUIRED)

# CMake passes the library directories of nvcc's host compiler to the linker, ahead of the C++ compiler's own. Only the
# newer of the two compilers has a libstdc++ that defines the symbols of both, so an older host compiler's is removed.
if(NOT CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES MATCHES "/gcc(-cross)?/[^/;]+/([0-9.]+)"
   OR CMAKE_MATCH_2 VERSION_LESS CMAKE_CXX_COMPILER_VERSION)
  foreach(directory IN LISTS CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES)
    if(EXISTS ${directory}/libstdc++.so OR EXISTS ${directory}/libstdc++.a)
      list(REMOVE_ITEM CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES ${directory})
    endif()
  endforeach()
endif()

if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
  set(CMAKE_CUDA_STANDARD 20)
else()
  # Older versions, such as JetPack 6.1's 3.22, do not know nvcc's flag for C++20.
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
