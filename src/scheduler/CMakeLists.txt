tandem_library(scheduler SOURCES lanes.cpp page_pool.cpp request_router.cpp scheduler.cpp step.cpp PUBLIC tandem_base)
