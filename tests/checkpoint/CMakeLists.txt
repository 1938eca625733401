tandem_test(checkpoint SOURCES config_test.cpp dummy_test.cpp open_test.cpp read_test.cpp
            LINK tandem_checkpoint)
target_link_options(checkpoint_test PRIVATE LINKER:--wrap=madvise)

# Run by the test_*.py files here.
add_executable(locate_driver locate_driver.cpp)
target_link_libraries(locate_driver PRIVATE tandem_checkpoint)
set_target_properties(locate_driver PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
