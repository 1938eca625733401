find_package(GTest REQUIRED)
include(GoogleTest)

tandem_library(test_support SOURCES support/files.cpp support/thread_ranks.cpp
               PUBLIC tandem_base GTest::gmock GTest::gtest_main)
target_compile_definitions(tandem_test_support PRIVATE TANDEM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

if(TANDEM_HAVE_CUDA)
  add_subdirectory(emulator)
  tandem_command(tandem-emulated tandem-emulated tandem_cuda_emulated)
endif()
add_subdirectory(base)
add_subdirectory(checkpoint)
add_subdirectory(text)
add_subdirectory(backend)
add_subdirectory(layout)
add_subdirectory(models)
add_subdirectory(scheduler)
add_subdirectory(comm)
add_subdirectory(cluster)
add_subdirectory(worker)
add_subdirectory(engine)
add_subdirectory(server)
add_subdirectory(launcher)
add_subdirectory(faults)
add_subdirectory(package)
add_subdirectory(fuzz)

# Under the sanitizers, optimising takes longer than it saves, except for the arithmetic. GCC
# then warns of the loops that it can no longer unroll.
foreach(library base cpu_kernels cpu_backend op_harness)
  target_compile_options(tandem_${library} PRIVATE "$<$<CONFIG:Sanitize>:-O1;-Wno-error>")
endforeach()
