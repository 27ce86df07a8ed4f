find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
taut_find_nanobind()
find_package(nanobind CONFIG REQUIRED NO_CMAKE_FIND_ROOT_PATH)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN taut ${sources})
taut_internal(_native)
target_link_libraries(_native PRIVATE taut::graph taut::lm taut::sphere)

# The extension contains its CUDA runtime and its libstdc++, so it loads on systems whose libstdc++ is older than the
# compiler's. It exports only its entry point and has its own nanobind domain, so that neither library shares symbols or
# exceptions with PyTorch's copy. libgcc_s stays shared, since a process must have one unwinder.
set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)
target_link_options(_native PRIVATE LINKER:--version-script=${version_script})
set_property(TARGET _native APPEND PROPERTY LINK_DEPENDS ${version_script})
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ TAUT_HAS_STATIC_LIBSTDCXX)
if(TAUT_HAS_STATIC_LIBSTDCXX)
  target_link_options(_native PRIVATE -static-libstdc++)
else()
  message(WARNING "Taut: libstdc++.a was not found, so the extension needs this compiler's libstdc++.so at run time. "
                  "To build a wheel for other systems, install libstdc++-static.")
endif()

if(SKBUILD)
  set(package_directory taut)
else()
  set(package_directory python/taut)
endif()
install(TARGETS _native LIBRARY DESTINATION ${package_directory})

if(TAUT_HIP)
  # taut/_hip_runtime.py reads this module before it loads the extension.
  file(STRINGS ${TAUT_HIP_INCLUDE_DIR}/hip/hip_version.h definition REGEX "^#define HIP_VERSION_MAJOR ")
  string(REGEX MATCH "[0-9]+" major_version "${definition}")
  file(CONFIGURE OUTPUT _hip_build.py CONTENT "HIP_MAJOR_VERSION = ${major_version}\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_hip_build.py DESTINATION ${package_directory})
endif()

if(NOT SKBUILD)
  install(DIRECTORY taut DESTINATION python PATTERN __pycache__ EXCLUDE PATTERN *.so EXCLUDE)
  # What pip would have installed beside the package.
  file(READ ${PROJECT_SOURCE_DIR}/pyproject.toml project_file)
  string(REGEX MATCH "\ndependencies = \\[\n([^]]*)" requirements "${project_file}")
  string(REGEX REPLACE " *\"([^\"]*)\"," "\\1" requirements "${CMAKE_MATCH_1}")
  file(CONFIGURE OUTPUT requirements.txt CONTENT "${requirements}")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/requirements.txt DESTINATION python)
endif()
