file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tandem_library(models SOURCES ${sources} PUBLIC tandem_layers)
