add_library(stand_in MODULE stand_in.cpp)
set_target_properties(stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

tandem_test(shared_library
  SOURCES shared_library_test.cpp ${PROJECT_SOURCE_DIR}/src/backend/cuda/shared_library.cpp
  LINK ${CMAKE_DL_LIBS})
target_compile_definitions(shared_library_test PRIVATE TANDEM_STAND_IN="$<TARGET_FILE:stand_in>")
add_dependencies(shared_library_test stand_in)
