tandem_library(scheduler SOURCES scheduler.cpp step.cpp PUBLIC tandem_base)
