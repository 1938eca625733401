tandem_library(planted_kernels SOURCES planted.cu planted_ptx.cu PUBLIC tandem_emulator)
tandem_emulate_kernels(planted.cu planted_ptx.cu)

tandem_test(emulator SOURCES cublas_test.cpp graph_test.cpp kernel_test.cpp memory_test.cpp runtime_test.cpp
                             ptx_test.cpp
            LINK tandem_planted_kernels)

if(NOT TANDEM_HAVE_NCCL)
  return()
endif()

add_executable(emulator_nccl_test nccl_test.cpp)
target_link_libraries(emulator_nccl_test PRIVATE tandem_planted_kernels GTest::gmock MPI::MPI_CXX)
target_compile_options(emulator_nccl_test PRIVATE -O0)
set_target_properties(emulator_nccl_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

function(add_nccl_test name ranks)
  add_test(NAME emulator.Nccl.${name}
           COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} --oversubscribe --bind-to none
                   $<TARGET_FILE:emulator_nccl_test> ${ARGN})
  set_tests_properties(emulator.Nccl.${name} PROPERTIES
    ENVIRONMENT "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")
endfunction()

add_nccl_test(OnTwoRanks 2)
add_nccl_test(OnThreeRanks 3)
add_nccl_test(MismatchedCountsAreCaught 2
              --gtest_also_run_disabled_tests --gtest_filter=*MismatchedCounts)
set_tests_properties(emulator.Nccl.MismatchedCountsAreCaught PROPERTIES PASS_REGULAR_EXPRESSION
  "mismatched collectives: number 1 is ncclAllReduce of [12] float32")
