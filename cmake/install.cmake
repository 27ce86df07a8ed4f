include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/taut)
get_property(parts GLOBAL PROPERTY TAUT_PARTS)
install(TARGETS ${parts} EXPORT taut-targets)
install(DIRECTORY include/taut TYPE INCLUDE)
install(EXPORT taut-targets NAMESPACE taut:: DESTINATION ${package_dir})

configure_file(cmake/taut-config.cmake.in taut-config.cmake @ONLY)
write_basic_package_version_file(taut-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/taut-config.cmake ${PROJECT_BINARY_DIR}/taut-config-version.cmake
        DESTINATION ${package_dir})
