# find_package(tandem) gives tandem::tandem and, where MPI is installed, tandem::mpi.

include(${CMAKE_CURRENT_LIST_DIR}/tandem-targets.cmake)

if(NOT DEFINED MPI_CXX_SKIP_MPICXX)
  set(MPI_CXX_SKIP_MPICXX ON)
endif()
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  include(${CMAKE_CURRENT_LIST_DIR}/tandem-mpi-targets.cmake)
elseif(tandem_FIND_REQUIRED_mpi)
  set(tandem_FOUND FALSE)
  set(tandem_NOT_FOUND_MESSAGE "tandem::mpi needs Open MPI's headers; install libopenmpi-dev")
endif()
