tandem_test(util
  SOURCES cgroup_test.cpp strings_test.cpp text_file_test.cpp text_stream_test.cpp units_test.cpp
  LINK tandem_util)
