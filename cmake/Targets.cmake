# The settings that all of Tandem's targets share, and the functions that declare them.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# -O3 lengthens the build and gains nothing: the hot loops are explicit vector code.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# Most of a source's compile time goes on the headers that it shares with its neighbours. So names
# in anonymous namespaces must differ within a target.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
if(NOT DEFINED CMAKE_UNITY_BUILD_BATCH_SIZE)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 10)
endif()

find_program(TANDEM_CCACHE ccache)
if(TANDEM_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${TANDEM_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${TANDEM_CCACHE})
endif()

# A target with the property TANDEM_UNSANITIZED keeps its usual flags, so ccache has its objects.
set(sanitized
    "$<AND:$<BOOL:${TANDEM_SANITIZE}>,$<NOT:$<BOOL:$<TARGET_PROPERTY:TANDEM_UNSANITIZED>>>>")
if(TANDEM_SANITIZE)
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CXX>,${sanitized}>:${flags};-O0;-g1;-UNDEBUG>")
  add_link_options(${flags})
endif()

# For targets whose speed does not repay the time that -O2 takes.
function(tandem_optimize_lightly)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<AND:$<CONFIG:Release>,$<NOT:${sanitized}>>:-O1>)
  endforeach()
endfunction()

add_library(tandem_settings INTERFACE)
target_include_directories(tandem_settings INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
# GCC 12 reports -Wrestrict falsely on std::string concatenation, and under the sanitizers warns of
# loops that it cannot unroll.
target_compile_options(tandem_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-unknown-pragmas>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${TANDEM_WERROR}>,$<NOT:${sanitized}>>:-Werror>")

# tandem_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]): one internal folder, as tandem_NAME.
function(tandem_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(tandem_${name} STATIC ${arg_SOURCES})
  target_link_libraries(tandem_${name} PUBLIC tandem_settings ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
endfunction()

# tandem_test(NAME SOURCES ... LINK ...): a GoogleTest program, build/tests/bin/NAME_test.
function(tandem_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LINK} tandem_test_support)
  # Optimising assertion macros costs more build time than it saves in the run.
  target_compile_options(${name}_test PRIVATE -O0)
  set_target_properties(${name}_test PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()
