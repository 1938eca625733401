# A project of its own: cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(tandem_examples LANGUAGES CXX)

if(NOT TARGET tandem::tandem)
  find_package(tandem REQUIRED COMPONENTS mpi)
endif()

add_executable(stream stream.cpp)
target_link_libraries(stream PRIVATE tandem::tandem)

add_executable(mpi_host mpi_host.cpp)
target_link_libraries(mpi_host PRIVATE tandem::mpi)
