// NCCL over MPI, as far as Tandem uses it.

#include <mpi.h>
#include <nccl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/libraries/collective.hpp"
#include "tests/emulator/libraries/exports.hpp"
#include "tests/emulator/libraries/nccl_host.hpp"
#include "tests/emulator/libraries/transfer.hpp"
#include "tests/emulator/machine.hpp"
#include "util/poll.hpp"

struct ncclComm {
  std::shared_ptr<tandem::emulator::Ring> ring;
  int device = 0;
  uint64_t collectives = 0;
  tandem::emulator::Marker last_collective;
  std::shared_ptr<int> graph_token = std::make_shared<int>();   // each captured call holds a copy
  std::map<std::pair<int, bool>, std::shared_ptr<void>> links;  // by peer, and whether it sends
};

namespace tandem::emulator {
namespace {

using Kind = CollectiveCall::Kind;

constexpr size_t kLinkBytes = size_t{8} << 20;

std::string& last_problem() {
  thread_local std::string problem;
  return problem;
}

/// As in NCCL, the explanation goes to ncclGetLastError and is not printed.
ncclResult_t failure(ncclResult_t result, std::string problem) {
  last_problem() = std::move(problem);
  return result;
}

int world_rank() {
  int rank = 0;
  if (mpi_is_running()) MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// The content of an ncclUniqueId: where the ranks meet, in MPI_COMM_WORLD.
struct Meeting {
  static constexpr uint64_t kMagic = 0x74'61'6e'64'65'6d;
  uint64_t magic = kMagic;
  int host_rank = 0;
  int tag = 0;
};

struct Member {
  int rank;
  int size;
  int world_rank;
  int pci_bus;
  size_t host_hash;
};

size_t host_hash() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return std::hash<std::string>()(nccl_parameter("NCCL_HOSTID").value_or(name.data()));
}

/// Everyone who joins, by NCCL rank. The process that made the id must be among them.
std::vector<Member> meet(const Meeting& meeting, const Member& self) {
  std::vector<Member> members(self.size, Member{.rank = -1});
  const int table_bytes = static_cast<int>(members.size() * sizeof(Member));
  if (self.world_rank != meeting.host_rank) {
    MPI_Ssend(&self, sizeof self, MPI_BYTE, meeting.host_rank, meeting.tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), table_bytes, MPI_BYTE, meeting.host_rank, meeting.tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    return members;
  }
  members[self.rank] = self;
  for (int joined = 1; joined < self.size; ++joined) {
    Member other{};
    MPI_Recv(&other, sizeof other, MPI_BYTE, MPI_ANY_SOURCE, meeting.tag, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    if (other.size != self.size || members[other.rank].rank >= 0) {
      fault("rank {} of {} does not fit the NCCL communicator of rank {} of {}", other.rank,
            other.size, self.rank, self.size);
    }
    members[other.rank] = other;
  }
  for (const Member& other : members) {
    if (other.rank == self.rank) continue;
    MPI_Ssend(members.data(), table_bytes, MPI_BYTE, other.world_rank, meeting.tag, MPI_COMM_WORLD);
  }
  return members;
}

ncclResult_t check_devices_differ(const std::vector<Member>& members) {
  for (const Member& a : members) {
    for (const Member& b : members) {
      if (a.rank < b.rank && a.host_hash == b.host_hash && a.pci_bus == b.pci_bus) {
        return failure(ncclInvalidUsage,
                       fmt::format("Duplicate GPU detected : rank {} and rank {} both on CUDA "
                                   "device {:x}000",
                                   a.rank, b.rank, a.pci_bus));
      }
    }
  }
  return ncclSuccess;
}

/// What setting up the links between the ranks of one host runs into.
ncclResult_t connect_neighbours(const std::vector<Member>& members, Ring& ring) {
  const auto neighbours = std::ranges::count(members, host_hash(), &Member::host_hash);
  if (neighbours == 1) return ncclSuccess;
  const bool peer_to_peer = nccl_parameter("NCCL_P2P_DISABLE") != "1";
  if (peer_to_peer && is_confined()) {
    return failure(ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
  }
  if (nccl_suffers("shm")) {
    return failure(ncclSystemError, "Error while creating shared memory segment (size 9637888)");
  }
  ring.blocked = peer_to_peer && nccl_suffers("acs");
  return ncclSuccess;
}

/// The two lines in which NCCL names its network.
void log_network() {
  log_nccl_info("NET/Socket : Using [0]" +
                nccl_parameter("NCCL_SOCKET_IFNAME").value_or("emulated"));
  log_nccl_info("Using network Socket");
}

/// What a captured collective keeps of the device's memory; see NVIDIA/nccl#1234.
size_t captured_bytes() {
  const bool by_pages = nccl_release() >= NCCL_VERSION(2, 19, 0) &&
                        nccl_release() < NCCL_VERSION(2, 22, 0) &&
                        nccl_parameter("NCCL_CUMEM_ENABLE") != "0";
  return by_pages ? size_t{2} << 20 : 512;
}

struct TransferCall {
  ncclComm_t comm;
  cudaStream_t stream;
  int peer;
  size_t bytes;
  const void* input;  // null in a receive
  void* output;
};

/// What an open group has put off: one initialisation, or transfers on one communicator and stream.
struct Group {
  std::function<ncclResult_t()> initialise;
  std::vector<TransferCall> transfers;
};

std::optional<Group>& open_group() {
  thread_local std::optional<Group> group;
  return group;
}

MPI_Comm join(const std::vector<Member>& members, int tag) {
  std::vector<int> world_ranks(members.size());
  for (const Member& member : members) world_ranks[member.rank] = member.world_rank;
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm joined = MPI_COMM_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  MPI_Group_incl(world, static_cast<int>(world_ranks.size()), world_ranks.data(), &group);
  MPI_Comm_create_group(MPI_COMM_WORLD, group, tag, &joined);
  MPI_Group_free(&group);
  MPI_Group_free(&world);
  return joined;
}

ncclResult_t enqueue(ncclComm_t comm, cudaStream_t handle, const CollectiveCall& call,
                     const void* input, void* output) {
  if (comm == nullptr) return failure(ncclInvalidArgument, "comm argument is NULL");
  const Ring& ring = *comm->ring;
  const Driver driver;
  const std::shared_ptr<Stream> stream = driver.stream(handle);
  if (stream == nullptr || stream->device != comm->device) {
    return failure(ncclUnhandledCudaError, "the stream is not one of the communicator's device");
  }

  const bool gathers = call.kind == Kind::kAllGather;
  const size_t bytes = call.input_bytes();
  const bool scatters = call.kind == Kind::kReduceScatter;
  const size_t output_bytes = gathers ? bytes * ring.size : scatters ? bytes / ring.size : bytes;
  driver->memory.require_reachable("the input of a collective", input, bytes, comm->device);
  driver->memory.require_reachable("the output of a collective", output, output_bytes,
                                   comm->device);
  const auto from = reinterpret_cast<uintptr_t>(input);
  const auto to = reinterpret_cast<uintptr_t>(output);
  if (from < to + output_bytes && to < from + bytes &&
      from + (scatters ? ring.rank * output_bytes : 0) != to + (gathers ? ring.rank * bytes : 0)) {
    fault("the input and output of {} overlap, but it is not in place", call.text());
  }

  ++driver->tally.collectives;
  const double laps = call.kind == Kind::kAllReduce ? 2 : 1;
  driver->tally.wire_bytes += laps * std::max(bytes, output_bytes) * (ring.size - 1) / ring.size;
  CollectiveCall made = call;
  made.captured = stream->capture != nullptr;
  std::shared_ptr<void> memory;
  if (made.captured) {
    memory = driver->memory.hold(captured_bytes(), comm->device);
    if (memory == nullptr) return failure(ncclUnhandledCudaError, "Cuda failure 'out of memory'");
  }
  submit_node(stream, [=, kept = std::pair(comm->graph_token, memory),
                       &streams = driver->streams](const auto& on) {
    // A communicator's collectives run in order, whichever streams they are on.
    auto collective =
        std::make_shared<Collective>(comm->ring, ++comm->collectives, made, input, output);
    comm->last_collective =
        streams.enqueue(on, [collective] { return collective->step(); }, {comm->last_collective});
  });
  return ncclSuccess;
}

/// The first send to a peer, and the first receive from it, wait for the peer and take memory.
ncclResult_t connect_lazily(ncclComm_t comm, int peer, bool sends) {
  if (comm->links.contains({peer, sends})) return ncclSuccess;
  if (nccl_suffers("send-fails")) return failure(ncclSystemError, "socketStartConnect: refused");
  if (!shake_hands(*std::shared_ptr(comm->ring), peer, sends)) {
    return failure(ncclSystemError, "aborted");
  }
  const Driver driver;
  ++driver->tally.waits;
  ++driver->tally.allocations;
  const auto& link = comm->links[{peer, sends}] = driver->memory.hold(kLinkBytes, comm->device);
  return link ? ncclSuccess : failure(ncclUnhandledCudaError, "Cuda failure 'out of memory'");
}

/// They run at the same time.
ncclResult_t enqueue_together(std::vector<TransferCall> calls) {
  if (calls.empty()) return ncclSuccess;
  ncclComm_t comm = calls[0].comm;
  // All ranks connect their links in one order, as each handshake blocks.
  std::ranges::sort(calls, {}, [&](const TransferCall& call) {
    return call.input != nullptr ? std::pair(comm->ring->rank, call.peer)
                                 : std::pair(call.peer, comm->ring->rank);
  });
  for (const TransferCall& call : calls) {
    if (call.comm != comm || call.stream != calls[0].stream) {
      fault("a group is emulated only on one communicator and stream");
    }
    if (const ncclResult_t result = connect_lazily(comm, call.peer, call.input != nullptr)) {
      return result;
    }
  }
  const Driver driver;
  const std::shared_ptr<Stream> stream = driver.stream(calls[0].stream);
  if (stream == nullptr || stream->device != comm->device) {
    return failure(ncclUnhandledCudaError, "the stream is not one of the communicator's device");
  }
  for (const TransferCall& call : calls) {
    driver->memory.require_reachable("the data of a transfer",
                                     call.input != nullptr ? call.input : call.output, call.bytes,
                                     comm->device);
  }
  ++driver->tally.collectives;
  const auto token = stream->capture ? comm->graph_token : nullptr;
  submit_node(stream, [=, kept = token, &streams = driver->streams](const auto& on) {
    const auto left = std::make_shared<std::list<Transfer>>();
    for (const TransferCall& call : calls) {
      left->emplace_back(comm->ring, call.peer, call.bytes, call.input, call.output);
    }
    const auto step = [left] {
      left->remove_if([](Transfer& transfer) { return transfer.step(); });
      return left->empty();
    };
    comm->last_collective = streams.enqueue(on, step, {comm->last_collective});
  });
  return ncclSuccess;
}

ncclResult_t enqueue_transfer(ncclComm_t comm, cudaStream_t handle, const CollectiveCall& call,
                              const void* input, void* output) {
  if (comm == nullptr) return failure(ncclInvalidArgument, "comm argument is NULL");
  if (call.root < 0 || call.root >= comm->ring->size || call.root == comm->ring->rank) {
    return failure(ncclInvalidArgument, "invalid peer");
  }
  const TransferCall transfer{comm, handle, call.root, call.input_bytes(), input, output};
  if (!open_group()) return enqueue_together({transfer});
  open_group()->transfers.push_back(transfer);
  return ncclSuccess;
}

}  // namespace

const Exports& nccl_exports() {
  static const Exports exports{
      EXPORTED(ncclGetVersion),  EXPORTED(ncclGetErrorString), EXPORTED(ncclGetLastError),
      EXPORTED(ncclGetUniqueId), EXPORTED(ncclCommInitRank),   EXPORTED(ncclCommGetAsyncError),
      EXPORTED(ncclCommDestroy), EXPORTED(ncclCommAbort),      EXPORTED(ncclAllReduce),
      EXPORTED(ncclAllGather),   EXPORTED(ncclSend),           EXPORTED(ncclRecv),
      EXPORTED(ncclGroupStart),  EXPORTED(ncclGroupEnd),       EXPORTED(ncclReduceScatter),
      EXPORTED(ncclReduce),      EXPORTED(ncclBroadcast),
  };
  return exports;
}

}  // namespace tandem::emulator

using namespace tandem::emulator;

ncclResult_t ncclGetVersion(int* version) {
  *version = nccl_release();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    default:
      return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t) { return last_problem().c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  const Meeting meeting{.host_rank = world_rank(), .tag = 20000 + made++ % 10000};
  *id = {};
  std::memcpy(id->internal, &meeting, sizeof meeting);
  return ncclSuccess;
}

namespace {

ncclResult_t initialise(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = nullptr;
  Meeting meeting;
  std::memcpy(static_cast<void*>(&meeting), id.internal, sizeof meeting);
  if (meeting.magic != Meeting::kMagic) fault("this NCCL id did not come from ncclGetUniqueId");
  if (rank < 0 || rank >= size) return failure(ncclInvalidArgument, "invalid rank");
  if (start_up_status() != cudaSuccess) return failure(ncclUnhandledCudaError, "no usable GPU");

  auto ring = std::make_shared<Ring>();
  ring->rank = rank;
  ring->size = size;
  if (size > 1) {
    if (!mpi_is_running()) fault("emulated NCCL runs over MPI; start the ranks with mpirun");
    const int bus = pci_bus_of(visible_devices().at(Driver::device()));
    const std::vector<Member> members = meet(meeting, {rank, size, world_rank(), bus, host_hash()});
    if (const ncclResult_t result = check_devices_differ(members)) return result;
    if (const ncclResult_t result = connect_neighbours(members, *ring)) return result;
    ring->mpi = join(members, meeting.tag);
    log_network();
  }
  *comm = new ncclComm{std::move(ring), Driver::device()};
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  show_nccl_version(rank);
  if (!open_group()) return initialise(comm, size, id, rank);
  open_group()->initialise = [=] { return initialise(comm, size, id, rank); };
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  open_group().emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Group group = std::exchange(open_group(), std::nullopt).value();
  return group.initialise ? group.initialise() : enqueue_together(group.transfers);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  if (comm == nullptr) return failure(ncclInvalidArgument, "comm argument is NULL");
  *error = ncclSuccess;  // a lost peer stays silent, as behind a pulled cable
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  if (comm->graph_token.use_count() > 1) {
    fault(
        "ncclCommDestroy would wait for a graph that captured the communicator; destroy it first");
  }
  Driver().wait(comm->last_collective);
  if (comm->ring->mpi != MPI_COMM_NULL && mpi_is_running()) MPI_Comm_free(&comm->ring->mpi);
  const Driver driver;  // for its memory
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  comm->ring->aborted = true;
  const auto graphs_are_gone = [&] {
    const Driver driver;
    return comm->graph_token.use_count() == 1;
  };
  tandem::poll_until(graphs_are_gone, tandem::Seconds(0));  // as the real one waits
  const Driver driver;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, {count, Kind::kAllReduce, type, op}, input, output);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, {count, Kind::kAllGather, type}, input, output);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t all = comm != nullptr ? count * comm->ring->size : 0;
  return enqueue(comm, stream, {all, Kind::kReduceScatter, type, op}, input, output);
}

// In a group these two run one after another, which is an order that NCCL may choose.

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, {count, Kind::kReduce, type, op, root}, input, output);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, stream, {count, Kind::kBroadcast, type, ncclSum, root}, input, output);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue_transfer(comm, stream, {.count = count, .type = type, .root = peer}, input,
                          nullptr);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue_transfer(comm, stream, {.count = count, .type = type, .root = peer}, nullptr,
                          output);
}
