// What the kernels are asked to do, and the formulas that CPU and GPU share. docs/losses.md derives them.
// Only the op* files include torch's headers.
#pragma once

#include <math.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define ANYWHERE __host__ __device__ inline
#else
#define ANYWHERE inline
#endif

namespace langguide {

constexpr int64_t kIgnore = -100;

enum class Type { float32, float16, bfloat16 };

// One loss's input and outputs, all contiguous. A loss that was not asked for has no rows.
struct Batch {
  const void* data;  // [rows, width]
  Type type;
  const int64_t* labels;
  int64_t rows, width, classes;
  float* loss;
  float* gradient;  // [rows, width]
};

// The tables are read as the caller holds them. Nothing is derived from them ahead of a call, so nothing goes stale.
struct Alignment : Batch {
  const float* text;  // [classes, text_width]
  int64_t text_width;
  bool cosine;
};

struct Gaussian : Batch {
  const float *mean, *var;  // [classes, width]
  float tau;
  // Null unless the labels were probabilities. Then each row has its mixture of the means, and its probabilities' sum.
  const float *mixed_means = nullptr, *masses = nullptr;  // [rows, width] and [rows]
};

// A row's Gaussian loss is mass * logsumexp(logits) - z . mean.
struct Target {
  const float* mean;
  float mass;
};

ANYWHERE Target target_of(const Gaussian& p, int64_t row, int64_t label) {
  if (p.masses) return {p.mixed_means + row * p.width, p.masses[row]};
  return {p.mean + label * p.width, 1};
}

// The backward pass: out = gradient * weight.
struct Scaling {
  const float* gradient;
  const float* weight;
  void* out;
  Type type;  // of `out`; never float16 on the CPU
  int64_t size;
};

// Uninitialised scratch memory, aligned to 64 bytes, that lives until the call returns.
struct Workspace {
  virtual ~Workspace() = default;
  virtual void* allocate(int64_t bytes) = 0;
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whether a sum of squares that was taken in float32 is far from both ends of its range. If not, take it in float64.
ANYWHERE bool is_moderate(float squares) { return 1e-24f < squares && squares < 1e30f; }

// 1 / |x| from |x|^2. Zero marks a row that gets no gradient, so an infinite row must give NaN, not zero.
ANYWHERE float inverse_length(double squares) {
  return squares < double(FLT_MIN) * FLT_MIN ? 0 : float(sqrt(squares) / squares);
}

// The alignment kernels work on unit rows, whatever the inputs' scale. A row's size is its length over the longest
// row's, whose inverse length is `least`. The cosine form gives every row size 1.
ANYWHERE float size_of(float inverse, float least, bool cosine) {
  return cosine ? 1 : inverse == 0 ? 0 : least / inverse;
}

// Sums along one row of the similarities G[i][j] = cos(v[i], v[j]) size[j], and of the text's T, made alike.
template <class Real>
struct RowSums {
  Real gg, tt, gt;
};

// The factor that gives such a row unit length, from the sum of its squares. A row of zeros stays zero.
template <class Real>
ANYWHERE Real inverse_root(Real squares) {
  return squares <= 0 ? 0 : 1 / std::sqrt(squares);
}

// The row's share of the alignment loss, whose derivative by G[i][j] is a G[i][j] - b T[i][j].
// `radial` is the part of the gradient along the row itself, which the cosine form's normalisation removes.
// Close to convergence the share is a small difference of the sums, and is right only if they are float64.
struct RowTerms {
  double loss;
  float a, b, radial;
};

template <class Real>
ANYWHERE RowTerms row_terms(RowSums<Real> s, bool cosine, Real kept) {
  const Real share = 1 / (kept * kept);
  if (cosine) {
    const float weight = float(2 * share);
    return {(s.gg - 2 * s.gt + s.tt) * share, weight, weight, float(4 * share * (s.gg - s.gt))};
  }
  const Real g = inverse_root(s.gg), t = inverse_root(s.tt), match = s.gt * g * t;
  const Real loss = (s.gg * g * g + s.tt * t * t - 2 * match) * share;
  return {loss, float(2 * share * match * g * g), float(2 * share * g * t), 0};
}

// What the gradient needs to know of a row.
struct RowScales {
  float a, b, size, text_size;
};

// The gradient by row i is the sum over j of this weight times unit row j, over row i's length.
ANYWHERE float pair_weight(RowScales i, RowScales j, float cosine, float text_cosine) {
  return (i.a * j.size * j.size + j.a * i.size * i.size) * cosine -
         (i.b * j.size * j.text_size + j.b * i.size * i.text_size) * text_cosine;
}

// Whether the form with no N x N matrix is the cheaper one, by a count of multiply-adds.
inline bool prefers_linear(const Alignment& p) {
  constexpr double kPair = 64;  // what is done to an entry between the products
  const double n = p.rows, width = p.width, text_width = p.text_width, classes = std::min(p.rows, p.classes);
  const double cosines = classes * classes * text_width / 2;
  const double by_cosines = cosines + 2 * classes * classes * width;
  const double by_text = classes * text_width * (1.5 * text_width + 4 * width);
  const double linear = n * width * (3 * width + 2 * kPair) + std::min(by_cosines, by_text);
  return linear < n * n * (1.5 * width + kPair) + cosines;
}

namespace cpu {

template <class T>
struct Strided {
  T* data;
  int64_t stride;  // from one row to the next
};

// out[rows, columns] = left[rows, depth] right[depth, columns], summed in float32. Each float of the two factors holds
// a pair of bfloat16 numbers, and two pairs multiply as low * low + high * high.
// oneDNN generates code for each new shape and never frees it, so callers round their batch up to whole vectors.
struct PairProduct {
  int64_t rows, depth, columns;
  Strided<const float> left, right;
  Strided<float> out;
  bool add = false;  // to what `out` holds
};

struct Context : Workspace {
  int64_t threads = 1;
  // Calls work(0) to work(workers - 1), on a thread each where it can.
  virtual void spread(int64_t workers, const std::function<void(int64_t)>& work) = 0;
};

// The caller has checked the labels. These two read float32.
void alignment(const Alignment& p, Context& context);
void gaussian(const Gaussian& p, Context& context);

void scale(const Scaling& job, Context& context);

// These are built only for a CPU with bfloat16 instructions. The others need can_multiply_pairs() to be true.
bool can_multiply_pairs();
void multiply_pairs(const PairProduct& p);
void alignment_bfloat16(const Alignment& p, Context& context);
void gaussian_bfloat16(const Gaussian& p, Context& context);

}  // namespace cpu

namespace gpu {

struct Matrix {
  const float* data;
  int64_t rows, columns, row_stride, column_stride;
  Matrix t() const { return {data, columns, rows, column_stride, row_stride}; }
};

struct Context : Workspace {
  void* stream = nullptr;
  // out = a b, or out += a b, by cuBLAS on that stream. `out` is contiguous.
  virtual void multiply(Matrix a, Matrix b, float* out, bool add) = 0;
  // Sorts the keys, with equal ones left in their order, and notes the place that each came from.
  virtual void sort(const int* keys, int64_t count, int* sorted, int64_t* places) = 0;
};

// A label out of range makes that loss NaN.
void losses(const Alignment& alignment, const Gaussian& gaussian, Context& context);
void scale(const Scaling& first, const Scaling& second, Context& context);

}  // namespace gpu
}  // namespace langguide
