tandem_library(probe SOURCES device_probe.cpp link_probe.cpp PUBLIC tandem_comm tandem_layout)
