# backend_mutants_test, for scripts/mutate-kernels: the emulated op suite, on kernels that hold
# every mutant. Their objects come first, so the linker takes none from tandem_cuda_emulated.

get_target_property(folder tandem_cuda_kernels SOURCE_DIR)
get_target_property(copies tandem_cuda_kernels SOURCES)
list(TRANSFORM copies PREPEND ${CMAKE_CURRENT_BINARY_DIR}/kernels/cuda/)
file(GLOB originals CONFIGURE_DEPENDS ${folder}/*)
add_custom_command(OUTPUT ${copies}
  COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/sites.py ${folder} ${CMAKE_CURRENT_BINARY_DIR}
  DEPENDS sites.py ${originals} VERBATIM)

add_library(tandem_mutants OBJECT EXCLUDE_FROM_ALL ${copies})
target_link_libraries(tandem_mutants PRIVATE tandem_emulator)
target_include_directories(tandem_mutants BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(tandem_mutants PRIVATE -w "SHELL:-include ${CMAKE_CURRENT_SOURCE_DIR}/mutant.hpp")
tandem_emulate_kernels(${copies})

add_executable(backend_mutants_test EXCLUDE_FROM_ALL mutant.cpp $<TARGET_OBJECTS:tandem_mutants>)
target_link_libraries(backend_mutants_test PRIVATE
  tandem_emulated_suite tandem_kernel_suite tandem_op_suite tandem_cuda_emulated)
set_target_properties(backend_mutants_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
