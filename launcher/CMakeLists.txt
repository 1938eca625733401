tandem_library(launcher
  SOURCES answer.cpp arguments.cpp batch.cpp batch_input.cpp batch_output.cpp bench.cpp chat.cpp
          cluster_file.cpp command_line.cpp console.cpp doctor.cpp generate.cpp job.cpp mpirun.cpp
          plan.cpp prompt.cpp serve.cpp stop_signals.cpp tokenize.cpp
  PUBLIC tandem_cluster tandem_engine tandem_mpi_transport
  PRIVATE tandem_server Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json
          PkgConfig::YAML_CPP)
target_compile_definitions(tandem_launcher PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and CLI11 and JSON are slow to optimise.
target_compile_options(tandem_launcher PRIVATE $<$<CONFIG:Release>:-O1>)

add_library(tandem_main OBJECT main.cpp)
target_link_libraries(tandem_main PRIVATE tandem_launcher)

# The command, with `gpu` as its CUDA backend. It holds the whole engine, so it can be copied alone.
function(tandem_command target name gpu)
  add_executable(${target} $<TARGET_OBJECTS:tandem_main> $<TARGET_OBJECTS:tandem_engine>)
  target_link_libraries(${target} PRIVATE tandem_launcher ${gpu})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
endfunction()

tandem_command(tandem-cli tandem tandem_gpu)
