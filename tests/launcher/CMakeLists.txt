tandem_test(launcher SOURCES command_line_test.cpp mpi_test.cpp $<TARGET_OBJECTS:tandem_engine>
                             $<TARGET_OBJECTS:tandem_runtime>
            LINK tandem_launcher tandem_without_cuda)
