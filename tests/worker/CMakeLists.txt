if(NOT TANDEM_HAVE_NCCL)
  return()
endif()

# One test to CTest, as both its ranks run every case together.
add_executable(step_emulated_test step_test.cpp)
target_link_libraries(step_emulated_test PRIVATE
  tandem_engine tandem_cuda_emulated tandem_mpi_transport tandem_test_support)
target_compile_options(step_emulated_test PRIVATE -O0)
set_target_properties(step_emulated_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME worker_emulated.Steps
         COMMAND ${MPIEXEC_EXECUTABLE} -np 2 --oversubscribe --allow-run-as-root --bind-to none
                 $<TARGET_FILE:step_emulated_test> --gtest_brief=1)
