// The CUDA kernels' tools. No kernel uses atomics: every sum has a fixed order, so results repeat exactly.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "losses.h"

namespace langguide::gpu {

constexpr int kLanes = 32, kWarps = 8, kThreads = kLanes * kWarps;

// The two-launch path takes a loss within these limits, whose rows it can read four columns at a time.
constexpr int kSmallRows = kThreads, kSmallClasses = 384;

// Its launches are cut to give a block to each multiprocessor of an H100. That is fixed, and not read from the card,
// so that the order of the sums depends on the shapes alone.
constexpr int kProcessors = 132;

void small_losses(const Alignment& alignment, const Gaussian& gaussian, Context& context);
void large_alignment(const Alignment& p, Context& context);
void large_gaussian(const Gaussian& p, Context& context);

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, const Context& context, Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(context.stream);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

__device__ inline int lane_index() { return threadIdx.x % kLanes; }
__device__ inline int warp_index() { return threadIdx.x / kLanes; }

template <class T>
__device__ T exchange(T value, int distance) {
  return __shfl_xor_sync(0xffffffff, value, distance);
}

// Over each group of `Lanes` neighbours, which all get the result.
template <int Lanes = kLanes, class T>
__device__ T warp_sum(T value) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value += exchange(value, distance);
  return value;
}

template <int Lanes = kLanes>
__device__ float warp_max(float value) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value = fmaxf(value, exchange(value, distance));
  return value;
}

template <class T>
__device__ T block_sum(T value) {
  __shared__ T by_warp[kWarps];
  value = warp_sum(value);
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  T total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += by_warp[warp];
  __syncthreads();
  return total;
}

// The least of some inverse lengths, leaving out the zeros.
template <int Lanes = kLanes>
__device__ float warp_least(float inverse) {
  return -warp_max<Lanes>(inverse > 0 ? -inverse : -INFINITY);
}

__device__ inline float block_least(float inverse) {
  __shared__ float by_warp[kWarps];
  float least = warp_least(inverse);
  if (lane_index() == 0) by_warp[warp_index()] = least;
  __syncthreads();
  for (int warp = 0; warp < kWarps; ++warp) least = fminf(least, by_warp[warp]);
  __syncthreads();
  return least;
}

// The row's label, or -1 if it is ignored, out of range or past the end. Tables are indexed by nothing else.
__device__ inline int64_t label_of(const Batch& p, int64_t row) {
  const int64_t label = p.labels[row < p.rows ? row : 0];  // with no branch, several such loads can be in flight
  const bool valid = (row < p.rows) & (0 <= label) & (label < p.classes);
  return valid ? label : -1;
}

// The divisor of both losses, counted by a whole block. A label out of range makes it NaN, and the loss with it.
__device__ inline float kept_rows(const Batch& p) {
  float count = 0;
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads)
    if (p.labels[row] != kIgnore) count += label_of(p, row) < 0 ? NAN : 1.f;
  count = block_sum(count);
  return count < 1 ? 1 : count;
}

// Calls body(T()) with the element type that `type` names.
template <class Body>
__device__ void with_type(Type type, Body body) {
  if (type == Type::float32) return body(float());
  if (type == Type::float16) return body(__half());
  body(__nv_bfloat16());
}

// A row of the input, or null if it takes no part.
template <class T>
__device__ const T* input_row(const Batch& p, int64_t row) {
  return label_of(p, row) < 0 ? nullptr : static_cast<const T*>(p.data) + row * p.width;
}

// a . b, by a whole warp, summed in Sum.
template <class Sum, class T>
__device__ Sum warp_dot(const T* a, const T* b, int64_t width) {
  Sum sum = 0;
#pragma unroll 4
  for (int64_t d = lane_index(); d < width; d += kLanes) sum += Sum(float(a[d])) * Sum(float(b[d]));
  return warp_sum(sum);
}

// 1 / |row| at any scale, by a whole warp, from its squares' sum in float32. Only an extreme row needs float64.
template <class T>
__device__ float inverse_length_of(const T* row, int64_t width, float squares) {
  if (!row) return 0;
  return is_moderate(squares) ? inverse_root(squares) : inverse_length(warp_dot<double>(row, row, width));
}

}  // namespace langguide::gpu
