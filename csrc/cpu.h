// The CPU kernels' tools. The compiler's vector extensions turn one source into AVX-512, AVX2, SSE or NEON.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "losses.h"

namespace langguide::cpu {

// Floats in a register, and registers across a tile: the part of a product that is summed without leaving them.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectors = 4;
#else
constexpr int kLanes = 4, kVectors = 2;
#endif
constexpr int64_t kTileRows = 6;
constexpr int64_t kPanel = 64;  // the right factor of a product is a panel: rows of this many floats, end to end

using Vector = float __attribute__((vector_size(4 * kLanes)));

inline Vector load(const float* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Vector v) { std::memcpy(to, &v, sizeof v); }

inline int64_t whole_vectors(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// e^x for x <= 0, to float32's precision: 2^n times a Taylor series in x - n ln 2. NaN stays NaN.
inline Vector exp_of(Vector x) {
  using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));
  constexpr float kRound = 12582912;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Vector shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vector series = Vector{} + 1.f / 5040;
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + c;
  const Vector power = Vector(((Integers(shifted) + 127) & 255) << 23);
  return x < -60.f ? Vector{} : series * power;  // smaller weights change no sum, and would breed slow denormals
}

// The bits of the nearest bfloat16. Ties go to the even one.
inline uint16_t to_bfloat16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x), upper = bits >> 16;
  const uint32_t nearest = (bits + 0x7fff + (upper & 1)) >> 16, quiet_nan = upper | 0x40;
  return x == x ? nearest : quiet_nan;
}

// Summed in T, in a fixed order. Defined for float and double.
template <class T>
T dot(const float* a, const float* b, int64_t count);

// 1 / |row| at any scale, or zero for a null row.
float inverse_length_of(const float* row, int64_t width);

// A scratch matrix. Its rows are an odd number of cache lines long, so that they spread over the cache.
struct Rows {
  int64_t stride;
  float* data;
  Rows(int64_t rows, int64_t columns, Context& context)
      : stride(stride_for(columns)), data(context.take<float>(rows * stride)) {}
  static int64_t stride_for(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }
  float* operator[](int64_t row) const { return data + row * stride; }
};

// A scratch matrix that is cut into panels.
struct Panels {
  int64_t rows, columns;
  float* data;
  Panels(int64_t rows, int64_t columns, Context& context)
      : rows(rows), columns(columns), data(context.take<float>(rows * count() * kPanel)) {}
  int64_t count() const { return ceil_div(columns, kPanel); }
  int64_t width(int64_t panel) const { return std::min(kPanel, columns - panel * kPanel); }
  float* operator[](int64_t panel) const { return data + panel * rows * kPanel; }
};

// The left factor of a product. It is read an element at a time, so it needs no packing.
struct Left {
  const float* data;
  int64_t row_stride, depth_stride = 1;
  Left at(int64_t row, int64_t k = 0) const {
    return {data + row * row_stride + k * depth_stride, row_stride, depth_stride};
  }
};

// out[rows, columns] = left[rows, depth] panel[depth, columns]. The panel is read in whole vectors.
struct Product {
  int64_t rows, depth, columns;
  Left left;
  const float* panel;
  float* out;
  int64_t out_stride = kPanel;
  bool add = false;             // to what `out` holds
  bool lower = false;           // skip the vectors that lie wholly above the diagonal
  const float* next = nullptr;  // a panel to fetch meanwhile
};

// An element's value does not depend on how the rows and columns are split between calls.
void multiply(const Product& p);

// to = factor * from, padded with zeros to whole vectors. With a factor of zero, `from` is not read.
inline void copy_scaled(const float* from, float factor, int64_t count, float* to) {
  const int64_t filled = factor == 0 ? 0 : count;
  int64_t i = 0;
  for (; i + kLanes <= filled; i += kLanes) store(to + i, factor * load(from + i));
  for (int64_t rest = i; rest < count; rest += kLanes) store(to + rest, Vector{});
  for (; i < filled; ++i) to[i] = factor * from[i];
}

// to[c][r] = from[r][c].
void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to, int64_t to_stride);

// Column r of the panel becomes factors[r] * from[r], or zeros if that factor is zero. So do the padding columns.
void pack_columns(Left from, const float* factors, int64_t rows, int64_t depth, float* panel);

// Threads pay once each has about this many multiply-adds to do. An element-wise step counts as kStep of them.
constexpr int64_t kThreadWork = 200'000, kStep = 16;

inline int64_t workers_for(int64_t work, const Context& context) {
  return std::clamp<int64_t>(work / kThreadWork, 1, context.threads);
}

// Calls task(index, worker) for each index below `count`, starting them in order. A worker's first task is
// always the same one, so that it finds the rows it had in the last stage still in its cache.
template <class Task>
void parallel(int64_t count, int64_t work, Context& context, Task task) {
  const int64_t workers = std::min(count, workers_for(work, context));
  std::atomic<int64_t> next = workers;
  const auto run = [&](int64_t worker) {
    for (int64_t index = worker; index < count; index = next++) task(index, worker);
  };
  if (workers > 1) return context.spread(workers, run);
  run(0);
}

// Calls task(first row, rows) for blocks of rows: an equal number for each worker, each small enough to stay in the
// second-level cache.
template <class Task>
void parallel_rows(int64_t rows, int64_t work, Context& context, Task task) {
  constexpr int64_t kMost = 144;
  const int64_t workers = workers_for(work, context);
  const int64_t block = std::max(kTileRows, ceil_div(rows, workers * ceil_div(rows, workers * kMost)));
  parallel(ceil_div(rows, block), work, context,
           [&](int64_t index, int64_t) { task(index * block, std::min(block, rows - index * block)); });
}

// The divisor of both losses: the number of rows that are not ignored, and at least one.
inline double kept_rows(const Batch& p) {
  return std::max<int64_t>(1, p.rows - std::count(p.labels, p.labels + p.rows, kIgnore));
}

// A row of the input, or null if it is ignored.
inline const float* input_row(const Batch& p, int64_t i) {
  return p.labels[i] == kIgnore ? nullptr : static_cast<const float*>(p.data) + i * p.width;
}

// A matrix whose rows become unit rows when they are multiplied by `inverse`, which is zero for one with no part.
struct Directions {
  Left rows;
  int64_t count, width;
  float *inverse, *size;
};

// The cosines between the rows.
Rows cosines(const Directions& x, Context& context);

// The batch's distinct labels. Rows of one class share their row of T, so the text side is computed by class.
struct Classes {
  std::vector<int64_t> labels, of_row;
  std::vector<int64_t> members, starts;  // class c has the rows members[starts[c]] to members[starts[c + 1] - 1]
  explicit Classes(const Batch& p);
};

// Each row's size, from the inverse lengths of all of them.
float* sizes_of(const float* inverse, int64_t count, bool cosine, Context& context);

// The text vectors of the batch's classes.
Directions class_text(const Alignment& p, const Classes& classes, Context& context);

// Writes each row's terms. `w` holds the cosines between the features, and row i of it becomes the weights of the unit
// rows in row i's gradient, for a row whose inverse length is inverses[i].
void cosines_to_weights(const Alignment& p, const float* inverses, const float* size, const Classes& classes,
                        const Directions& text, const Rows& w, RowTerms* terms, Context& context);

inline double total_loss(const RowTerms* terms, int64_t count) {
  double loss = 0;
  for (int64_t i = 0; i < count; ++i) loss += terms[i].loss;
  return loss;
}

// Writes the gradient, and each row's terms. `text` has a row for each class.
void linear_alignment(const Alignment& p, const Directions& v, const Classes& classes, const Directions& text,
                      RowTerms* terms, Context& context);

}  // namespace langguide::cpu
