// Batch norm in training, with the addition and the ReLU that follow it. x is [rows, C], and C is at most 512.
#include <algorithm>

using I = long;
constexpr I MOST = 512, CHUNK = 64;

// sums[0..C) and sums[C..2C) of the two terms that `terms` gives: float32 within a chunk, float64 across them.
template <class Terms>
static inline void column_sums(I rows, I C, double* sums, Terms terms) {
  std::fill(sums, sums + 2 * C, 0.0);
#pragma omp parallel for reduction(+ : sums[:2 * C])
  for (I first = 0; first < rows; first += CHUNK) {
    float a[MOST], b[MOST];
    std::fill(a, a + C, 0.f), std::fill(b, b + C, 0.f);
    for (I row = first; row < std::min(rows, first + CHUNK); row++)
#pragma omp simd
      for (I c = 0; c < C; c++) terms(row * C + c, c, a[c], b[c]);
    for (I c = 0; c < C; c++) sums[c] += a[c], sums[C + c] += b[c];
  }
}

template <class Step>
static inline void each(I rows, I C, Step step) {
#pragma omp parallel for firstprivate(step)
  for (I row = 0; row < rows; row++)
#pragma omp simd
    for (I c = 0; c < C; c++) step(row * C + c, c);
}

extern "C" void moments(const float* x, const float* centre, double* sums, I rows, I C) {
  column_sums(rows, C, sums, [=](I i, I c, float& a, float& b) {
    float d = x[i] - centre[c];
    a += d, b += d * d;
  });
}

extern "C" void normalise(const float* x, const float* skip, const float* scale, const float* shift, float* y,
                          I rows, I C) {
  if (skip) each(rows, C, [=](I i, I c) { float v = x[i] * scale[c] + shift[c] + skip[i]; y[i] = v < 0 ? 0 : v; });
  else each(rows, C, [=](I i, I c) { float v = x[i] * scale[c] + shift[c]; y[i] = v < 0 ? 0 : v; });
}

// g is the gradient below the ReLU. Without a skip it is not stored, and the ReLU's input is computed again.
extern "C" void gradient_sums(const float* x, const float* y, const float* dy, const float* scale, const float* shift,
                              const float* mean, float* g, double* sums, I rows, I C) {
  if (g)
    column_sums(rows, C, sums, [=](I i, I c, float& a, float& b) {
      float above = dy[i], v = y[i] > 0 ? above : 0;
      g[i] = v, a += v, b += v * (x[i] - mean[c]);
    });
  else
    column_sums(rows, C, sums, [=](I i, I c, float& a, float& b) {
      float above = dy[i], v = x[i] * scale[c] + shift[c] > 0 ? above : 0;
      a += v, b += v * (x[i] - mean[c]);
    });
}

extern "C" void gradient(const float* x, const float* dy, const float* scale, const float* shift, const float* slope,
                         const float* offset, const float* g, float* dx, I rows, I C) {
  if (g) each(rows, C, [=](I i, I c) { dx[i] = g[i] * scale[c] + x[i] * slope[c] + offset[c]; });
  else
    each(rows, C, [=](I i, I c) {
      float above = dy[i], v = x[i] * scale[c] + shift[c] > 0 ? above : 0;
      dx[i] = v * scale[c] + x[i] * slope[c] + offset[c];
    });
}
