tandem_library(layout SOURCES axis.cpp layout.cpp PUBLIC tandem_base)
