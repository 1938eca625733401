tandem_library(layout SOURCES layout.cpp PUBLIC tandem_base)
