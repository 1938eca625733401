# Each target is build/tests/bin/fuzz_NAME. It runs under libFuzzer in the `fuzz` preset, and in any
# other replays its seeds as a test.
if(TANDEM_FUZZ)
  tandem_library(fuzz_main SOURCES libfuzzer_entry.cpp ../support/files.cpp)
  target_compile_definitions(tandem_fuzz_main PRIVATE TANDEM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_options(tandem_fuzz_main INTERFACE -fsanitize=fuzzer)
  # No target runs them, and instrumenting them takes Clang over ten minutes.
  target_compile_options(tandem_cpu_kernels PRIVATE -fno-sanitize=all -O0)
else()
  tandem_library(fuzz_main SOURCES replay_main.cpp PUBLIC tandem_test_support)
endif()

function(tandem_fuzz_target name)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE tandem_fuzz_main ${ARGN})
  set_target_properties(fuzz_${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  if(NOT TANDEM_FUZZ)
    target_compile_options(fuzz_${name} PRIVATE -O0)
    add_test(NAME fuzz.${name} COMMAND fuzz_${name} ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  endif()
endfunction()

tandem_fuzz_target(safetensors tandem_checkpoint)
tandem_fuzz_target(config tandem_models)
tandem_fuzz_target(tokenizer tandem_text)
tandem_fuzz_target(template tandem_text)
tandem_fuzz_target(grammar tandem_grammar nlohmann_json::nlohmann_json)
tandem_fuzz_target(request tandem_protocol tandem_engine tandem_without_cuda
                   $<TARGET_OBJECTS:tandem_runtime>)
