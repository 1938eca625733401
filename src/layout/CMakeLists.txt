tandem_library(layout SOURCES axis.cpp layout.cpp parallelism.cpp split.cpp stages.cpp PUBLIC tandem_base)
