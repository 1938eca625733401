# The two shared libraries that users link, and what `cmake --install` puts in place.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Shared, so that users need none of Tandem's own dependencies in order to build.
function(tandem_public_library target name)
  add_library(tandem::${name} ALIAS ${target})
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${name} VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

add_library(tandem SHARED $<TARGET_OBJECTS:tandem_engine> $<TARGET_OBJECTS:tandem_runtime>)
target_link_libraries(tandem PRIVATE tandem_engine tandem_gpu)
tandem_public_library(tandem tandem)

add_library(tandem_mpi SHARED $<TARGET_OBJECTS:tandem_mpi_transport>)
target_link_libraries(tandem_mpi PUBLIC tandem MPI::MPI_CXX PRIVATE tandem_core)
tandem_public_library(tandem_mpi mpi)
set_target_properties(tandem_mpi PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(tandem-cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tandem)
install(TARGETS tandem-cli)
install(TARGETS tandem EXPORT tandem-targets)
install(TARGETS tandem_mpi EXPORT tandem-mpi-targets)
install(EXPORT tandem-targets NAMESPACE tandem:: DESTINATION ${package_dir})
install(EXPORT tandem-mpi-targets NAMESPACE tandem:: DESTINATION ${package_dir})
install(DIRECTORY include/tandem TYPE INCLUDE)
install(DIRECTORY models/demo DESTINATION ${CMAKE_INSTALL_DATADIR}/tandem)
install(FILES LICENSE TYPE DOC)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/tandem-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tandem-config.cmake ${PROJECT_BINARY_DIR}/tandem-config-version.cmake
        DESTINATION ${package_dir})
