tandem_test(base SOURCES dtype_test.cpp strings_test.cpp text_file_test.cpp units_test.cpp
            LINK tandem_base)
