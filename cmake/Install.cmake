# The libraries, the headers, and what pkg-config and find_package read. Both of those give paths
# relative to themselves, so the prefix may be chosen when installing, and moved afterwards.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS opwright opwright_static EXPORT targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/opwright TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/opwright)
install(EXPORT targets NAMESPACE opwright:: FILE opwright-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(opwright-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/opwright-config.cmake ${PROJECT_BINARY_DIR}/opwright-config-version.cmake
  DESTINATION ${package_dir})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN link_flags " " private_libraries)
configure_file(cmake/opwright.pc.in opwright.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/opwright.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
