// A library for shared_library_test.cpp to find.

extern "C" [[gnu::visibility("default")]] int stand_in() { return 13; }
