tandem_library(base SOURCES dtype.cpp request_limits.cpp text_file.cpp units.cpp PUBLIC fmt::fmt Threads::Threads)
