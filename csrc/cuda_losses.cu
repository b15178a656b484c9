// The GPU's entry points: the choice of path for the forward pass, and the one launch of the backward pass.
#include "cuda_tools.h"

namespace langguide::gpu {
namespace {

constexpr int kEach = 4;  // the elements that one thread of the backward pass scales

ANYWHERE int64_t blocks_for(const Scaling& job) { return ceil_div(job.size, kEach * kThreads); }

__device__ void scale_block(const Scaling& job, int64_t block) {
  const auto place = [&](int i) { return (block * kEach + i) * kThreads + threadIdx.x; };
  float values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = place(i) < job.size ? job.gradient[place(i)] : 0;
  const float weight = *job.weight;
  with_type(job.type, [&](auto zero) {
    using T = decltype(zero);
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (place(i) < job.size) static_cast<T*>(job.out)[place(i)] = T(weight * values[i]);
  });
}

__global__ void scale_both(const Scaling first, const Scaling second) {
  if (blockIdx.x < blocks_for(first)) return scale_block(first, blockIdx.x);
  scale_block(second, blockIdx.x - blocks_for(first));
}

bool comes_in_fours(const void* matrix, int64_t width) {
  return width % 4 == 0 && reinterpret_cast<uintptr_t>(matrix) % (4 * sizeof(float)) == 0;
}

bool is_small(const Batch& p) { return p.rows <= kSmallRows && comes_in_fours(p.data, p.width); }

}  // namespace

void losses(const Alignment& alignment, const Gaussian& gaussian, Context& context) {
  const bool small_alignment = is_small(alignment) && comes_in_fours(alignment.text, alignment.text_width);
  const bool small_gaussian = is_small(gaussian) && gaussian.classes <= kSmallClasses && !gaussian.masses &&
                              comes_in_fours(gaussian.mean, gaussian.width) &&
                              comes_in_fours(gaussian.var, gaussian.width);
  small_losses(small_alignment ? alignment : Alignment{}, small_gaussian ? gaussian : Gaussian{}, context);
  if (!small_alignment && alignment.rows) large_alignment(alignment, context);
  if (!small_gaussian && gaussian.rows) large_gaussian(gaussian, context);
}

void scale(const Scaling& first, const Scaling& second, Context& context) {
  const int64_t blocks = blocks_for(first) + blocks_for(second);
  if (blocks) launch(scale_both, blocks, context, first, second);
}

}  // namespace langguide::gpu
