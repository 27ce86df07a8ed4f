# Both libraries are used as headers only, so nothing that links Taut needs them.
include(FetchContent)

# Sets `variable` to the directory that holds `header`: an installed copy, or else a pinned release.
function(taut_find_headers variable header repository tag subdirectory)
  find_path(${variable} ${header})
  if(NOT ${variable})
    message(STATUS "Taut: ${header} is not installed; fetching ${repository} at ${tag}")
    string(TOLOWER ${variable} name)
    FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON SOURCE_SUBDIR not-built)
    FetchContent_MakeAvailable(${name})
    set(${variable} ${${name}_SOURCE_DIR}/${subdirectory} PARENT_SCOPE)
  endif()
endfunction()

# Highway gained this header in 1.0, so an older installation is passed over.
taut_find_headers(TAUT_HIGHWAY_DIR hwy/per_target.h https://github.com/google/highway.git 1.4.0 .)
taut_find_headers(TAUT_JSON_DIR nlohmann/json_fwd.hpp https://github.com/nlohmann/json.git v3.12.0 include)

# Sets nanobind_ROOT to the interpreter's own copy, or else to a pinned release that pip puts in the build directory.
function(taut_find_nanobind)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT root)
    set(directory ${PROJECT_BINARY_DIR}/_deps/nanobind)
    set(root ${directory}/nanobind/cmake)
    if(NOT EXISTS ${root})
      message(STATUS "Taut: nanobind is not installed; fetching it with pip")
      execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --target ${directory} nanobind==3.1.*)
    endif()
    if(NOT EXISTS ${root})
      message(FATAL_ERROR "Taut: install nanobind for ${Python_EXECUTABLE}, or pass -DTAUT_PYTHON=OFF")
    endif()
  endif()
  set(nanobind_ROOT ${root} PARENT_SCOPE)
endfunction()
