#include "tests/emulator/device/block.hpp"

#include <alloca.h>

#include <array>
#include <bit>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

#include "tests/emulator/card.hpp"
#include "tests/emulator/fault.hpp"

extern "C" {
constinit thread_local uint3 threadIdx{}, blockIdx{};
constinit thread_local dim3 blockDim, gridDim;
}

namespace tandem::emulator {

constinit thread_local RunningThread running;

namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

uint3 position_of(uint64_t index, dim3 shape) {
  return {static_cast<unsigned>(index % shape.x), static_cast<unsigned>(index / shape.x % shape.y),
          static_cast<unsigned>(index / shape.x / shape.y)};
}

std::string text_of(Site site) {
  const char* slash = std::strrchr(site.file, '/');
  return fmt::format("{}:{}", slash != nullptr ? slash + 1 : site.file, site.line);
}

bool same_site(Site a, Site b) {
  return a.line == b.line && (a.file == b.file || std::strcmp(a.file, b.file) == 0);
}

struct Thread {
  enum class State { kReady, kAtBarrier, kInWarpOperation, kExited };

  boost::context::fiber fibre;
  std::span<const std::byte> stack;
  unsigned index = 0;
  uint3 position{};
  State state = State::kExited;
  AsyncCopies copies;
  bool early = false;

  // What it waits in.
  Site site{};
  WarpOp op = WarpOp::kSync;
  unsigned mask = 0;
  unsigned source_lane = 0;
  uint64_t value = 0;
  uint64_t result = 0;
  WarpInstruction instruction = nullptr;  // of a kMatrix, whose `value` points to the operands
};

/// The result of a warp operation for one of the `lanes` in it.
uint64_t result_for(const Thread& thread, const Thread* lanes) {
  if (thread.op == WarpOp::kSync || thread.op == WarpOp::kMatrix) return 0;
  if (thread.op == WarpOp::kShuffle) {
    // CUDA leaves the value of a lane outside the mask undefined, so it is NaN.
    const bool takes_part = (thread.mask >> thread.source_lane & 1) != 0;
    return takes_part ? lanes[thread.source_lane].value : ~uint64_t{0};
  }
  const uint64_t wanted = thread.op == WarpOp::kBallot ? 1 : thread.value;
  uint64_t found = 0;
  for (unsigned rest = thread.mask; rest != 0; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    if (lanes[lane].value == wanted) found |= uint64_t{1} << lane;
  }
  return found;
}

/// Runs blocks on one host thread. Fibres are kept from block to block, and each hands over
/// straight to the next. The last thread to become ready runs first, so a warp gets as far ahead
/// of the others as the barriers allow.
class BlockRunner {
 public:
  BlockRunner() = default;
  BlockRunner(const BlockRunner&) = delete;
  BlockRunner& operator=(const BlockRunner&) = delete;

  ~BlockRunner() {
    launch_ = nullptr;  // lets each fibre return, where Boost would unwind it with an exception
    for (Thread& thread : threads_) {
      if (thread.fibre) switch_to(thread);
    }
  }

  void run(const Launch& launch, const Memory& memory, Random& random) {
    launch_ = &launch;
    random_ = &random;
    size_ = launch.block.x * launch.block.y * launch.block.z;
    for (unsigned index = 0; index < size_; ++index) {
      threads_[index].index = index;
      threads_[index].position = position_of(index, launch.block);
      if (!threads_[index].fibre) start_fibre(threads_[index]);
    }
    blockDim = launch.block;
    gridDim = launch.grid;
    if (barriers_.now() > UINT32_MAX / 2) {
      barriers_ = {};
      shared_.forget();
    }
    shared_.start_launch(launch.shared_bytes);

    std::vector<uint64_t> blocks(uint64_t{launch.grid.x} * launch.grid.y * launch.grid.z);
    std::iota(blocks.begin(), blocks.end(), 0);
    random.shuffle(std::span(blocks));
    for (const uint64_t block : blocks) {
      blockIdx = position_of(block, launch.grid);
      barriers_.start_block();
      exited_ = 0;
      release_block();
      running = {&launch, &memory, &shared_, &races_};
      const int64_t fetched = kernel_work.fetched_bytes;
      switch_to(*ready_[--ready_count_]);
      if (kernel_work.fetched_bytes > fetched) ++kernel_work.fetching_blocks;
      running = {};
      if (exited_ != size_) report_deadlock();
    }
    races_.end_launch();
  }

  int barrier(bool vote, Site site) {
    if (at_barrier_ == 0) {
      barrier_site_ = site;
      votes_ = 0;
    } else if (!same_site(site, barrier_site_)) {
      running.instruction = nullptr;
      kernel_fault("reaches a divergent barrier: it is at {}, while others wait at {}",
                   text_of(site), text_of(barrier_site_));
    }
    current_->state = Thread::State::kAtBarrier;
    current_->site = site;
    votes_ += vote ? 1 : 0;
    if (++at_barrier_ == size_) {
      at_barrier_ = 0;
      last_votes_ = votes_;
      barriers_.pass_barrier();
      release_block();
    }
    run_next();
    return last_votes_;
  }

  uint64_t collective(WarpOp op, unsigned mask, uint64_t value, unsigned source_lane, Site site) {
    Thread& self = *current_;
    const unsigned warp = self.index / kWarpSize;
    const unsigned own_bit = 1U << self.index % kWarpSize;
    if ((mask & own_bit) == 0) {
      running.instruction = nullptr;
      kernel_fault("is not in its own mask {:#010x} at {}", mask, text_of(site));
    }
    self.state = Thread::State::kInWarpOperation;
    self.site = site;
    self.op = op;
    self.mask = mask;
    self.source_lane = source_lane;
    self.value = value;
    waiting_lanes_[warp] |= own_bit;
    if ((waiting_lanes_[warp] & mask) == mask) try_release_warp(warp, op, mask);
    run_next();
    return self.result;
  }

  void wait_for_earlier_kernels() { running.early = current_->early = false; }

  void matrix_collective(WarpInstruction instruction, void* operands, Site site) {
    current_->instruction = instruction;
    collective(WarpOp::kMatrix, ~0U, reinterpret_cast<uintptr_t>(operands), 0, site);
  }

 private:
  void start_fibre(Thread& thread) {
    const auto body = [this, &thread](boost::context::fiber&& from) {
      previous_->fibre = std::move(from);
      // Stacks that all began at one offset in a page would compete for the same cache sets.
      const void* top = alloca(64 + thread.index % kWarpSize * 448);
      constexpr size_t kUsable = kStackBytes - (size_t{32} << 10);
      thread.stack = {static_cast<const std::byte*>(top) - kUsable, kUsable};
      running.stack = thread.stack;
      while (launch_ != nullptr) {
        running.early = thread.early = launch_->early;
        launch_->call.run(launch_->call.closure);
        // Its successor waits only for this kernel, and so would not wait for those before it.
        if (thread.early) kernel_fault("ends without waiting for earlier kernels");
        thread.copies.exit_thread();
        thread.state = Thread::State::kExited;
        ++exited_;
        run_next();
      }
      previous_ = &thread;
      current_ = &host_;
      return std::move(host_.fibre);
    };
    thread.fibre = boost::context::fiber(
        std::allocator_arg, boost::context::protected_fixedsize_stack(kStackBytes), body);
  }

  void switch_to(Thread& next) {
    previous_ = std::exchange(current_, &next);
    threadIdx = next.position;
    running.index = next.index;
    running.stack = next.stack;
    running.copies = &next.copies;
    running.early = next.early;
    boost::context::fiber from = std::move(next.fibre).resume();
    previous_->fibre = std::move(from);
  }

  void run_next() {
    Thread& next = ready_count_ != 0 ? *ready_[--ready_count_] : host_;
    if (&next != current_) switch_to(next);
  }

  void make_ready(Thread& thread) {
    thread.state = Thread::State::kReady;
    ready_[ready_count_++] = &thread;
  }

  void release_block() {
    for (unsigned index = 0; index < size_; ++index) make_ready(threads_[index]);
    random_->shuffle(std::span(ready_.data(), ready_count_));
  }

  void try_release_warp(unsigned warp, WarpOp op, unsigned mask) {
    Thread* lanes = &threads_[warp * kWarpSize];
    for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
      const Thread& other = lanes[std::countr_zero(rest)];
      if (other.op != op || other.mask != mask) return;  // it may come here later
    }
    if (op == WarpOp::kMatrix) run_instruction(lanes);
    waiting_lanes_[warp] &= ~mask;
    if (op == WarpOp::kSync) barriers_.pass_warp_barrier(warp);
    const unsigned stride = random_->below(kWarpSize) | 1;  // odd, so it visits every lane
    const unsigned first = random_->below(kWarpSize);
    for (unsigned step = 0; step < kWarpSize; ++step) {
      const unsigned lane = (first + step * stride) % kWarpSize;
      if ((mask >> lane & 1) == 0) continue;
      lanes[lane].result = result_for(lanes[lane], lanes);
      make_ready(lanes[lane]);
    }
  }

  void run_instruction(const Thread* lanes) const {
    LaneOperands operands;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      const Thread& other = lanes[lane];
      if (other.instruction != current_->instruction || !same_site(other.site, current_->site)) {
        running.instruction = nullptr;
        kernel_fault("reaches a divergent matrix instruction: it is at {}, and lane {} at {}",
                     text_of(current_->site), lane, text_of(other.site));
      }
      operands[lane] = reinterpret_cast<void*>(other.value);
    }
    current_->instruction(operands);
  }

  [[noreturn]] void report_deadlock() const {
    std::map<std::string, unsigned> groups;
    for (const Thread& thread : std::span(threads_.data(), size_)) {
      if (thread.state == Thread::State::kAtBarrier) {
        ++groups[fmt::format("wait at the barrier at {}", text_of(thread.site))];
      } else if (thread.state == Thread::State::kInWarpOperation) {
        ++groups[fmt::format("wait for lanes {:#010x} at {}", thread.mask, text_of(thread.site))];
      } else {
        ++groups["have exited"];
      }
    }
    std::string list;
    for (const auto& [what, count] : groups) list += fmt::format("\n  {} threads {}", count, what);
    fault(
        "block ({}, {}, {}) is stuck at {}:{}\n  in {}", blockIdx.x, blockIdx.y, blockIdx.z,
        at_barrier_ + exited_ == size_ ? "a divergent barrier" : "a warp operation with a bad mask",
        list, source_of(launch_->call.kernel));
  }

  const Launch* launch_ = nullptr;
  Random* random_ = nullptr;
  Barriers barriers_;
  SharedMemory shared_{barriers_};
  DeviceRaces races_{barriers_};

  Thread host_;
  std::array<Thread, kMaxThreadsPerBlock> threads_;
  Thread* current_ = &host_;
  Thread* previous_ = nullptr;
  std::array<Thread*, kMaxThreadsPerBlock> ready_{};
  unsigned ready_count_ = 0;
  unsigned size_ = 0;
  unsigned exited_ = 0;

  unsigned at_barrier_ = 0;
  Site barrier_site_{};
  int votes_ = 0;
  int last_votes_ = 0;
  std::array<unsigned, kMaxThreadsPerBlock / kWarpSize> waiting_lanes_{};
};

constinit thread_local BlockRunner* runner = nullptr;

}  // namespace

void run_kernel(const Launch& launch, const Memory& memory, Random& random) {
  thread_local const auto owned = std::make_unique<BlockRunner>();
  runner = owned.get();
  runner->run(launch, memory, random);
}

constinit KernelWork kernel_work;

int block_barrier(bool vote, Site site) {
  ++kernel_work.barriers;
  return runner->barrier(vote, site);
}

uint64_t warp_collective(WarpOp op, unsigned mask, uint64_t value, unsigned source_lane,
                         Site site) {
  ++kernel_work.warp_collectives;
  return runner->collective(op, mask, value, source_lane, site);
}

void whole_warp_instruction(WarpInstruction instruction, void* operands, Site site) {
  runner->matrix_collective(instruction, operands, site);
}

void let_next_kernel_start() {
  if (!running.launch->early)
    kernel_fault("lets the next kernel start, though early starts are off");
}

uint64_t global_time() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void wait_for_earlier_kernels() { runner->wait_for_earlier_kernels(); }

unsigned lane_index() { return running.index % kWarpSize; }

bool is_built_in_variable(const void* address) {
  const auto within = [address](const auto& variable) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(&variable) <
           sizeof variable;
  };
  return within(threadIdx) || within(blockIdx) || within(blockDim) || within(gridDim);
}

std::string stop_running_thread() {
  const Launch* launch = std::exchange(running.launch, nullptr);
  if (launch == nullptr) return "host code";
  if (running.instruction == nullptr) running.instruction = launch->call.kernel;
  return fmt::format("thread {} of block ({}, {}, {})", running.index, blockIdx.x, blockIdx.y,
                     blockIdx.z);
}

void abort_kernel(const std::string& thread, const std::string& deed) {
  fault("{} {}\n  in {}", thread, deed, source_of(running.instruction));
}

}  // namespace tandem::emulator
