# The Python tests talk to this program.
add_executable(grammar_driver grammar_driver.cpp)
target_link_libraries(grammar_driver PRIVATE tandem_grammar nlohmann_json::nlohmann_json)
target_compile_options(grammar_driver PRIVATE -O0)
set_target_properties(grammar_driver PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
