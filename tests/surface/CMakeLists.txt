add_executable(whole_api whole_api.cpp)
target_link_libraries(whole_api PRIVATE tandem::mpi)
set_target_properties(whole_api PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
