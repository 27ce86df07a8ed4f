find_package(GTest QUIET)
if(NOT GTest_FOUND)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG release-1.12.1
                       GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER sources EXCLUDE REGEX ^graph_)
add_executable(taut_tests ${sources})
taut_internal(taut_tests)
target_link_libraries(taut_tests PRIVATE taut::lm taut::sphere GTest::gtest_main)

add_executable(taut_graph_tests graph_cache_test.cpp graph_settings_test.cpp)
taut_internal(taut_graph_tests)
target_link_libraries(taut_graph_tests PRIVATE taut::graph GTest::gtest_main)
if(TAUT_CUDA OR TAUT_HIP)
  target_sources(taut_graph_tests PRIVATE graph_test.cpp)
endif()

include(GoogleTest)
gtest_discover_tests(taut_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
gtest_discover_tests(taut_graph_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
