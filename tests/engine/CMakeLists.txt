# Through the shared library, as users link it.
tandem_test(engine SOURCES engine_test.cpp layouts_test.cpp LINK tandem::tandem)
