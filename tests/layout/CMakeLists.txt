tandem_test(layout SOURCES layout_test.cpp LINK tandem_layout)
