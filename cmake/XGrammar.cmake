# XGrammar, as a static library. Its own CMake file forces -Werror, LTO and the Python bindings.

set(TANDEM_XGRAMMAR_DIR "" CACHE PATH "XGrammar's unpacked source package; fetched if empty")
set(xgrammar_dir ${TANDEM_XGRAMMAR_DIR})
if(NOT xgrammar_dir)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/fetch-xgrammar OUTPUT_VARIABLE xgrammar_dir
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
if(NOT EXISTS ${xgrammar_dir}/cpp/lark_converter.cc)
  message(FATAL_ERROR "${xgrammar_dir} is not XGrammar's source package; correct "
                      "TANDEM_XGRAMMAR_DIR. scripts/fetch-xgrammar names the version")
endif()

file(GLOB sources ${xgrammar_dir}/cpp/*.cc ${xgrammar_dir}/cpp/converter_ext/*.cc
     ${xgrammar_dir}/cpp/support/*.cc)
add_library(xgrammar STATIC ${sources})
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_dir}/include ${xgrammar_dir}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_dir}/3rdparty/picojson)
# src/grammar/grammar.cpp has the log functions.
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
# Clang rejects it as C++20.
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD OFF
                                          EXPORT_COMPILE_COMMANDS OFF TANDEM_UNSANITIZED ON)
# It is slow to optimise, and only the files that walk the vocabulary repay that.
tandem_optimize_lightly(xgrammar)
target_compile_options(xgrammar PRIVATE -w -fno-sanitize=all)
list(FILTER sources INCLUDE REGEX
     "/(earley_parser|grammar_compiler|grammar_matcher)\\.cc$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)

include(GNUInstallDirs)
install(FILES ${xgrammar_dir}/LICENSE ${xgrammar_dir}/NOTICE
        DESTINATION ${CMAKE_INSTALL_DOCDIR}/xgrammar)
