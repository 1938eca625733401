// An application that owns MPI and lends its ranks to Tandem:
//   mpirun -np 2 --bind-to none mpi_host MODEL [PROMPT]

#include <mpi.h>

#include <iostream>
#include <tandem/mpi.hpp>
#include <tandem/tandem.hpp>

namespace {

void answer(const char* model, const char* prompt) {
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  // Without a size, the engine measures its ranks and chooses a layout.
  tandem::Engine engine({.model = model, .tensor_parallel_size = ranks},
                        tandem::mpi::ranks(MPI_COMM_WORLD));
  if (engine.rank() != 0) return engine.wait();
  for (const tandem::Token& token : engine.generate({.messages = {{"user", prompt}}})) {
    std::cout << token.text << std::flush;
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: mpirun --bind-to none mpi_host MODEL [PROMPT]\n";
    return 2;
  }
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  try {
    answer(argv[1], argc > 2 ? argv[2] : "Who are you?");
  } catch (const tandem::Error& error) {
    // After a fault the other ranks may never answer, so MPI_Finalize could wait for ever.
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Barrier(MPI_COMM_WORLD);  // the application's communicator is as it was
  MPI_Finalize();
}
