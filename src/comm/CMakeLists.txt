tandem_library(comm SOURCES agreement.cpp control.cpp diagnosis.cpp health.cpp host_group.cpp PUBLIC tandem_backend)
tandem_library(mpi_transport SOURCES mpi/mpi_transport.cpp PUBLIC tandem_base MPI::MPI_CXX)
