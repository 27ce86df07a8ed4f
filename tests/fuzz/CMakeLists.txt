# Every test build compiles the target. Only one that scripts/fuzz has instrumented can link it.
add_library(taut_fuzz_target OBJECT readers.cpp)
taut_internal(taut_fuzz_target)
target_link_libraries(taut_fuzz_target PUBLIC taut::lm)

if(TAUT_SANITIZE MATCHES fuzzer-no-link)
  add_executable(taut_fuzz)
  target_link_libraries(taut_fuzz PRIVATE taut_fuzz_target -fsanitize=fuzzer)
endif()
