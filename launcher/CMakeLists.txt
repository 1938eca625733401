tandem_library(launcher
  SOURCES arguments.cpp command_line.cpp commands/answer.cpp commands/batch.cpp
          commands/batch_input.cpp commands/batch_output.cpp commands/batch_results.cpp
          commands/bench.cpp commands/bench_server.cpp commands/chat.cpp commands/cluster_file.cpp
          commands/doctor.cpp commands/generate.cpp commands/plan.cpp commands/prompt.cpp
          commands/serve.cpp commands/tokenize.cpp console.cpp foreign_flags.cpp job.cpp
          line_editor.cpp log.cpp mpi/abandon.cpp mpi/binding.cpp mpi/hosts.cpp mpi/interfaces.cpp
          mpi/launch_context.cpp mpi/loopback.cpp mpi/mpirun.cpp mpi/mpirun_output.cpp
          mpi/supervisor.cpp secrets.cpp settings_file.cpp speculation_options.cpp stop_signals.cpp
  PUBLIC tandem_engine tandem_mpi_transport
  PRIVATE tandem_server Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json
          PkgConfig::EDIT PkgConfig::YAML_CPP spdlog::spdlog)
target_compile_definitions(tandem_launcher PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and CLI11 and JSON are slow to optimise.
tandem_optimize_lightly(tandem_launcher)

add_library(tandem_loopback_bind MODULE mpi/loopback_bind.cpp)
target_compile_options(tandem_loopback_bind PRIVATE -g0 -fno-sanitize=all)
target_link_options(tandem_loopback_bind PRIVATE -s -fno-sanitize=all LINKER:--as-needed)
set(loopback_bind ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libtandem_loopback_bind.so)
set_source_files_properties(mpi/loopback.cpp PROPERTIES
  OBJECT_DEPENDS ${loopback_bind} COMPILE_DEFINITIONS TANDEM_LOOPBACK_BIND="${loopback_bind}")
add_dependencies(tandem_launcher tandem_loopback_bind)

add_library(tandem_main OBJECT main.cpp)
target_link_libraries(tandem_main PRIVATE tandem_launcher)

# The command, with `gpu` as its CUDA backend. It holds the whole engine, so it can be copied alone.
function(tandem_command target name gpu)
  add_executable(${target} $<TARGET_OBJECTS:tandem_main> $<TARGET_OBJECTS:tandem_engine>
                 $<TARGET_OBJECTS:tandem_runtime>)
  target_link_libraries(${target} PRIVATE tandem_launcher ${gpu})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
endfunction()

tandem_command(tandem-cli tandem tandem_gpu)
