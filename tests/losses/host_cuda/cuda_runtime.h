// Just enough of CUDA to compile csrc/*.cu, unchanged, as ordinary C++. scheduler.cpp runs the threads.
#pragma once

#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace host {
extern bool backwards;  // run blocks, warps and lanes from the last to the first
extern std::vector<int> launches;  // the blocks in each
cudaError_t run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void shuffle(void* value, size_t bytes, int lane_mask);
}  // namespace host

void __syncthreads();
void __syncwarp();

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  host::shuffle(&value, sizeof value, lane_mask);
  return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return host::run_grid(config->gridDim.x, config->blockDim.x, [&] { kernel(arguments...); });
}
