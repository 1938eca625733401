tandem_library(scheduler SOURCES page_pool.cpp scheduler.cpp step.cpp PUBLIC tandem_base)
