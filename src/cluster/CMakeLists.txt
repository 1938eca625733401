tandem_library(cluster SOURCES binding.cpp hosts.cpp interfaces.cpp launch_context.cpp
               PUBLIC tandem_comm)
