tandem_test(scheduler SOURCES dp_schedulers_test.cpp draft_policy_test.cpp request_router_test.cpp scheduler_test.cpp
            LINK tandem_scheduler)
