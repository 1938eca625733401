tandem_library(comm SOURCES control.cpp host_communicator.cpp nccl_settings.cpp PUBLIC tandem_backend)
tandem_library(mpi_transport SOURCES mpi/mpi_transport.cpp PUBLIC tandem_core MPI::MPI_CXX)
