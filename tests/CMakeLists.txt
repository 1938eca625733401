find_package(GTest REQUIRED)
include(GoogleTest)

tandem_library(test_support SOURCES support/files.cpp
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
