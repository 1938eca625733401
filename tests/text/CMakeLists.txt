tandem_test(text SOURCES jinja_test.cpp merge_queue_test.cpp text_codec_test.cpp
            LINK tandem_text)

# The Python conformance tests talk to this program.
add_executable(text_driver text_driver.cpp)
target_link_libraries(text_driver PRIVATE tandem_text)
set_target_properties(text_driver PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
