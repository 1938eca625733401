tandem_test(layout SOURCES layout_test.cpp planner_test.cpp LINK tandem_layout)
