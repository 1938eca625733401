add_executable(read_bandwidth read_bandwidth.cpp)
target_link_libraries(read_bandwidth PRIVATE tandem_settings fmt::fmt PkgConfig::HWY Threads::Threads)
