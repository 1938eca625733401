tandem_test(launcher SOURCES command_line_test.cpp $<TARGET_OBJECTS:tandem_engine>
            LINK tandem_launcher tandem_without_cuda)
