// Stands in for op_cuda.cpp: one forward and one backward pass, from stdin to stdout.
// test_cuda_host.py writes and reads the same fields in the same order.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "cuda_runtime.h"
#include "losses.h"

using namespace langguide;

struct HostContext : gpu::Context {
  std::vector<void*> blocks;

  ~HostContext() override {
    for (void* block : blocks) std::free(block);
  }

  // Of the exact size, for AddressSanitizer, and full of NaN, so that reading before writing shows.
  void* allocate(int64_t bytes) override {
    if (posix_memalign(&blocks.emplace_back(), 64, bytes)) std::abort();
    return std::memset(blocks.back(), 0xff, bytes);
  }

  void multiply(gpu::Matrix a, gpu::Matrix b, float* out, bool add) override {
    for (int64_t i = 0; i < a.rows; ++i)
      for (int64_t j = 0; j < b.columns; ++j) {
        double sum = add ? out[i * b.columns + j] : 0;
        for (int64_t k = 0; k < a.columns; ++k)
          sum += a.data[i * a.row_stride + k * a.column_stride] * b.data[k * b.row_stride + j * b.column_stride];
        out[i * b.columns + j] = sum;
      }
  }

  void sort(const int* keys, int64_t count, int* sorted, int64_t* places) override {
    std::iota(places, places + count, 0);
    std::stable_sort(places, places + count, [&](int64_t i, int64_t j) { return keys[i] < keys[j]; });
    for (int64_t i = 0; i < count; ++i) sorted[i] = keys[places[i]];
  }

  template <class T>
  const T* read(int64_t count) {
    T* values = take<T>(count);
    if (std::fread(values, sizeof(T), count, stdin) != size_t(count)) std::abort();
    return values;
  }

  int64_t number() { return *read<int64_t>(1); }
};

int64_t bytes_of(const Batch& p) { return p.rows * p.width * (p.type == Type::float32 ? 4 : 2); }

Batch read_batch(HostContext& context) {
  Batch p{};
  p.rows = context.number();
  p.width = context.number();
  p.classes = context.number();
  p.type = Type(context.number());
  p.data = context.read<char>(bytes_of(p));
  p.labels = context.read<int64_t>(p.rows);
  p.loss = context.take<float>(1);
  p.gradient = context.take<float>(p.rows * p.width);
  return p;
}

int main() {
  HostContext context;
  host::backwards = context.number();
  Alignment alignment{read_batch(context)};
  alignment.cosine = context.number();
  alignment.text_width = context.number();
  alignment.text = context.read<float>(alignment.classes * alignment.text_width);
  Gaussian gaussian{read_batch(context)};
  gaussian.mean = context.read<float>(gaussian.classes * gaussian.width);
  gaussian.var = context.read<float>(gaussian.classes * gaussian.width);
  gaussian.tau = *context.read<float>(1);
  if (context.number()) {
    gaussian.mixed_means = context.read<float>(gaussian.rows * gaussian.width);
    gaussian.masses = context.read<float>(gaussian.rows);
  }

  gpu::losses(alignment, gaussian, context);
  const auto backward = [&](const Batch& p) {
    return Scaling{p.gradient, context.read<float>(1), context.allocate(bytes_of(p)), p.type, p.rows * p.width};
  };
  const Scaling first = backward(alignment), second = backward(gaussian);
  gpu::scale(first, second, context);

  std::fwrite(alignment.loss, sizeof(float), 1, stdout);
  std::fwrite(gaussian.loss, sizeof(float), 1, stdout);
  std::fwrite(first.out, 1, bytes_of(alignment), stdout);
  std::fwrite(second.out, 1, bytes_of(gaussian), stdout);
  std::fwrite(host::launches.data(), sizeof(int), host::launches.size(), stdout);
}
