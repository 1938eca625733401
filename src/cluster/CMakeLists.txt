tandem_library(cluster SOURCES abandon.cpp binding.cpp hosts.cpp interfaces.cpp launch_context.cpp mpirun_output.cpp
               PUBLIC tandem_comm)
