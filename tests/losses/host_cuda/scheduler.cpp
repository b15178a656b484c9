// Runs a block's threads as coroutines, in the least forgiving order that CUDA allows: a lane goes on alone to its
// next shuffle, and a warp to its next barrier. A missing barrier then gives wrong values every time, not by chance.
// This file is built without the sanitizers, which must not see the jumps between stacks.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

namespace host {

bool backwards = false;
std::vector<int> launches;

namespace {

constexpr unsigned kLanes = 32, kMostThreads = 1024, kStackBytes = 1 << 16;
enum Stop { kAtShuffle, kAtBarrier, kFinished };

struct Thread {
  void* place[5];
  bool started;
  unsigned shuffles;
  char offers[2][8];  // two in turn, so that a lane may offer again before its partner has read
} threads[kMostThreads];

void* scheduler[5];
Stop last_stop;
const std::function<void()>* current;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, message);
  std::_Exit(1);
}

// swapcontext would make a system call at each of the millions of switches.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void pass(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void stop(Stop why) {
  last_stop = why;
  pass(threads[threadIdx.x].place, scheduler);
}

void thread_main() {
  for (;;) {
    threads[threadIdx.x].shuffles = 0;
    (*current)();
    stop(kFinished);
  }
}

[[gnu::noipa]] void start_thread() {
  alignas(64) static char stacks[kMostThreads][kStackBytes];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, thread_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

Stop resume(unsigned index) {
  threadIdx.x = index;
  if (threads[index].started) {
    pass(scheduler, threads[index].place);
  } else {
    threads[index].started = true;
    start_thread();
  }
  return last_stop;
}

// Runs each of `count` members to its next stop, which must be of one kind for all.
template <class Run>
Stop run_each(unsigned count, const char* disagreement, Run run) {
  const Stop first = run(backwards ? count - 1 : 0);
  for (unsigned i = 1; i < count; ++i)
    if (run(backwards ? count - 1 - i : i) != first) fail(disagreement);
  return first;
}

Stop run_warp(unsigned warp) {
  for (;;) {
    const Stop why = run_each(kLanes, "only part of a warp reached a shuffle or barrier",
                              [&](unsigned lane) { return resume(warp * kLanes + lane); });
    if (why != kAtShuffle) return why;
  }
}

}  // namespace

cudaError_t run_grid(unsigned blocks, unsigned count, const std::function<void()>& kernel) {
  if (blocks == 0 || count == 0 || count > kMostThreads || count % kLanes) return cudaErrorInvalidConfiguration;
  launches.push_back(blocks);
  current = &kernel;
  run_each(blocks, "", [&](unsigned block) {
    blockIdx.x = block;
    while (run_each(count / kLanes, "only part of the block reached a barrier", run_warp) != kFinished) continue;
    return kFinished;
  });
  return cudaSuccess;
}

void shuffle(void* value, size_t bytes, int lane_mask) {
  const unsigned self = threadIdx.x, turn = threads[self].shuffles++ % 2;
  std::memcpy(threads[self].offers[turn], value, bytes);
  stop(kAtShuffle);
  std::memcpy(value, threads[self ^ lane_mask].offers[turn], bytes);
}

}  // namespace host

void __syncthreads() { host::stop(host::kAtBarrier); }
void __syncwarp() { host::stop(host::kAtShuffle); }
