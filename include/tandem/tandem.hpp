#pragma once

// All of tandem::tandem. For several ranks, also include tandem/mpi.hpp and link tandem::mpi.
#include "tandem/engine.hpp"
