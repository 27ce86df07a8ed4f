if(TAUT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${TAUT_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${TAUT_SANITIZE})
endif()

# Gives a target the project's private headers, settings and warnings.
function(taut_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${TAUT_HIGHWAY_DIR} ${TAUT_JSON_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(${target} PRIVATE TAUT_CUDA=$<BOOL:${TAUT_CUDA}> TAUT_HOPPER=$<BOOL:${TAUT_HOPPER}>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
  if(TAUT_WERROR)
    target_compile_options(${target} PRIVATE $<IF:$<COMPILE_LANGUAGE:CUDA>,--Werror=all-warnings,-Werror>)
  endif()
endfunction()

# Defines the library taut::<part> from the sources that follow.
function(taut_part part)
  add_library(taut_${part} STATIC ${ARGN})
  add_library(taut::${part} ALIAS taut_${part})
  set_target_properties(taut_${part} PROPERTIES EXPORT_NAME ${part})
  target_compile_features(taut_${part} INTERFACE cxx_std_20)
  target_include_directories(taut_${part} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  taut_internal(taut_${part})
  set_property(GLOBAL APPEND PROPERTY TAUT_PARTS taut_${part})
endfunction()
