file(GLOB_RECURSE product_sources CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/include/*.hpp ${PROJECT_SOURCE_DIR}/kernels/*.[ch]pp
     ${PROJECT_SOURCE_DIR}/kernels/*.cu ${PROJECT_SOURCE_DIR}/kernels/*.cuh
     ${PROJECT_SOURCE_DIR}/src/*.[ch]pp)
add_custom_command(OUTPUT build_id.cpp
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=build_id.cpp -DVERSION=${PROJECT_VERSION}
          "-DSOURCES=${product_sources}" -P ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
  DEPENDS ${product_sources} VERBATIM)
# A library of its own, as it changes with every edit.
tandem_library(build_id SOURCES ${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp)

tandem_library(core
  SOURCES dtype.cpp int8_wire.cpp quantized_rows.cpp request_limits.cpp
  PUBLIC tandem_util)
# At -O2 GCC leaves these loops scalar, and every sum between CPU ranks passes through them.
set_source_files_properties(dtype.cpp int8_wire.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
