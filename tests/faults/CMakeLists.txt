add_library(saboteur MODULE saboteur.cpp)
target_link_libraries(saboteur PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(saboteur PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)
target_include_directories(saboteur PRIVATE ${PROJECT_SOURCE_DIR}/src)
