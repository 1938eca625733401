tandem_test(planner SOURCES planner_test.cpp LINK tandem_planner)
tandem_test(footprint SOURCES footprint_test.cpp LINK tandem::tandem tandem_planner)
