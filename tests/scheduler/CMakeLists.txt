tandem_test(scheduler SOURCES scheduler_test.cpp LINK tandem_scheduler)
