tandem_library(comm SOURCES control.cpp host_group.cpp PUBLIC tandem_backend)

# Objects, as both the command and the installed tandem::mpi take them whole.
add_library(tandem_mpi_transport OBJECT mpi/mpi_transport.cpp)
target_link_libraries(tandem_mpi_transport PUBLIC tandem_base MPI::MPI_CXX)
