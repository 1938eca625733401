tandem_test(scheduler SOURCES request_router_test.cpp scheduler_test.cpp LINK tandem_scheduler)
