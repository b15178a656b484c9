// A 3x3 convolution with stride 1 or 2 and padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for AVX-512.
// Images are float32 [N, H, W, channels]. The output's sides are multiples of 4, and channels of 32.
#include <immintrin.h>

#include <algorithm>
#include <cstdlib>

using V = __m512;
using I = long;
#define INLINE static inline __attribute__((always_inline))
INLINE V load(const float* p) { return _mm512_loadu_ps(p); }
INLINE void store(float* p, V v) { _mm512_storeu_ps(p, v); }

INLINE V fetch(const float* p, I ahead) { return _mm_prefetch(p + ahead, _MM_HINT_T1), load(p); }
INLINE void put(float* p, V v, I ahead) { _mm_prefetch(p + ahead, _MM_HINT_T1), store(p, v); }
// The three transforms along one axis, and their transposes for the gradients.
struct Stride1 {
  static constexpr int STRIDE = 1, SIDE = 6;
  INLINE void input_of(const V* d, V* o) {
    V a = d[4] - 4.f * d[2], b = d[3] - 4.f * d[1], c = d[4] - d[2], e = d[3] - d[1];
    o[0] = 4.f * d[0] - 5.f * d[2] + d[4], o[1] = a + b, o[2] = a - b;
    o[3] = c + 2.f * e, o[4] = c - 2.f * e, o[5] = 4.f * d[1] - 5.f * d[3] + d[5];
  }
  INLINE void input_back(const V* g, V* o) {
    V a = g[1] + g[2], b = g[1] - g[2], c = g[3] + g[4], e = g[3] - g[4];
    o[0] = 4.f * g[0], o[1] = 4.f * (g[5] - b) - 2.f * e, o[2] = -5.f * g[0] - 4.f * a - c;
    o[3] = b + 2.f * e - 5.f * g[5], o[4] = g[0] + a + c, o[5] = g[5];
  }
  INLINE void output_of(const V* m, V* o) {
    V a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
    o[0] = m[0] + a + c, o[1] = b + 2.f * e, o[2] = a + 4.f * c, o[3] = b + 8.f * e + m[5];
  }
  INLINE void output_back(const V* g, V* o) {
    V a = g[0] + g[2], b = g[1] + g[3], c = g[0] + 4.f * g[2], e = g[1] + 4.f * g[3];
    o[0] = g[0], o[1] = a + b, o[2] = a - b, o[3] = c + 2.f * e, o[4] = c - 2.f * e, o[5] = g[3];
  }
  INLINE void weight_of(const V* w, V* o) {
    V a = (w[0] + w[2]) * (-1.f / 6), b = w[1] * (-1.f / 6), c = w[0] * (1.f / 24) + w[2] * (1.f / 6);
    o[0] = w[0] * .25f, o[1] = a + b, o[2] = a - b, o[3] = c - .5f * b, o[4] = c + .5f * b, o[5] = w[2];
  }
  INLINE void weight_back(const V* g, V* o) {
    V a = g[1] + g[2], b = g[1] - g[2], c = g[3] + g[4], e = g[3] - g[4];
    o[0] = g[0] * .25f - a * (1.f / 6) + c * (1.f / 24), o[1] = e * (1.f / 12) - b * (1.f / 6);
    o[2] = (c - a) * (1.f / 6) + g[5];
  }
};

// With stride 2, the odd pixels meet two weights, which is F(4, 2), and the even pixels meet one.
struct Stride2 {
  static constexpr int STRIDE = 2, SIDE = 9;
  INLINE void input_of(const V* d, V* o) {
    V a = d[6] - d[2];
    o[0] = 2.f * (d[0] - d[4]) + a, o[1] = d[6] - d[4] - 2.f * d[2], o[2] = 2.f * d[2] - 3.f * d[4] + d[6];
    o[3] = a, o[4] = d[8] - d[4] - 2.f * a, o[5] = d[1], o[6] = d[3], o[7] = d[5], o[8] = d[7];
  }
  INLINE void input_back(const V* g, V* o) {
    V a = g[0] + g[3] - 2.f * g[4];
    o[0] = 2.f * g[0], o[2] = 2.f * (g[2] - g[1]) - a, o[4] = -2.f * g[0] - g[1] - 3.f * g[2] - g[4];
    o[6] = a + g[1] + g[2], o[8] = g[4], o[1] = g[5], o[3] = g[6], o[5] = g[7], o[7] = g[8];
  }
  INLINE void output_of(const V* m, V* o) {
    V a = m[1] + m[2], b = m[1] - m[2];
    o[0] = m[0] + a + m[3] + m[5], o[1] = b + 2.f * m[3] + m[6];
    o[2] = a + 4.f * m[3] + m[7], o[3] = b + 8.f * m[3] + m[4] + m[8];
  }
  INLINE void output_back(const V* g, V* o) {
    V a = g[0] + g[2], b = g[1] + g[3];
    o[0] = g[0], o[1] = a + b, o[2] = a - b, o[3] = g[0] + 2.f * g[1] + 4.f * g[2] + 8.f * g[3], o[4] = g[3];
    o[5] = g[0], o[6] = g[1], o[7] = g[2], o[8] = g[3];
  }
  INLINE void weight_of(const V* w, V* o) {
    o[0] = w[0] * .5f, o[1] = (w[0] + w[2]) * -.5f, o[2] = (w[2] - w[0]) * (1.f / 6);
    o[3] = (w[0] + 2.f * w[2]) * (1.f / 6), o[4] = w[2], o[5] = o[6] = o[7] = o[8] = w[1];
  }
  INLINE void weight_back(const V* g, V* o) {
    o[0] = (g[0] - g[1]) * .5f + (g[3] - g[2]) * (1.f / 6), o[1] = g[5] + g[6] + g[7] + g[8];
    o[2] = g[4] - g[1] * .5f + (g[2] + 2.f * g[3]) * (1.f / 6);
  }
};

template <int IN, int OUT, void (*along)(const V*, V*), class Get, class Put>
INLINE void both_axes(Get get, Put put) {
  V half[OUT][IN], in[IN], out[OUT];
#pragma GCC unroll 9
  for (int j = 0; j < IN; j++) {
#pragma GCC unroll 9
    for (int i = 0; i < IN; i++) in[i] = get(i, j);
    along(in, out);
#pragma GCC unroll 9
    for (int i = 0; i < OUT; i++) half[i][j] = out[i];
  }
#pragma GCC unroll 9
  for (int i = 0; i < OUT; i++) {
    along(half[i], out);
#pragma GCC unroll 9
    for (int j = 0; j < OUT; j++) put(i, j, out[j]);
  }
}

// A matrix for each place in a tile, in panels of 16 columns. The padding spreads them over the cache's sets.
struct Stack {
  float* data;
  I panel, stride;
  Stack(int slot, I rows, I columns) : panel((rows | 1) * 16), stride(panel * (columns / 16) | 16) {
    static float* memory[4];
    static I sizes[4];
    if (sizes[slot] < 82 * stride) {
      free(memory[slot]);
      memory[slot] = (float*)aligned_alloc(64, 4 * (sizes[slot] = 82 * stride));
    }
    data = memory[slot];
  }
  float* at(I p, I row, I column) const { return data + p * stride + (column >> 4) * panel + row * 16 + (column & 15); }
};

// 8 x 32 of a product. `a` is read along its rows, or with TRANSPOSED along its columns.
template <bool TRANSPOSED>
INLINE void block(const float* a, I a_step, const float* b, I b_panel, float* c, I c_panel, I depth, bool add,
                  const float*& ahead, I lines) {
  V sum[8][2];
#pragma GCC unroll 8
  for (int r = 0; r < 8; r++) {
    sum[r][0] = sum[r][1] = V{};
    _mm_prefetch(c + 16 * r, _MM_HINT_T0), _mm_prefetch(c + c_panel + 16 * r, _MM_HINT_T0);
  }
  const float* b2 = b + b_panel;
  for (I k = 0; k < depth; k += 16, a += a_step) {
    for (I line = 0; line < lines; line++, ahead += 16) _mm_prefetch(ahead, _MM_HINT_T1);
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++, b += 16, b2 += 16) {
      V left = load(b), right = load(b2);
#pragma GCC unroll 8
      for (int r = 0; r < 8; r++) {
        V x = _mm512_set1_ps(a[TRANSPOSED ? 16 * i + r : 16 * r + i]);
        sum[r][0] = _mm512_fmadd_ps(x, left, sum[r][0]), sum[r][1] = _mm512_fmadd_ps(x, right, sum[r][1]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < 8; r++, c += 16) {
    store(c, add ? load(c) + sum[r][0] : sum[r][0]);
    store(c + c_panel, add ? load(c + c_panel) + sum[r][1] : sum[r][1]);
  }
}

template <bool TRANSPOSED>
static void product(const Stack& a, const Stack& b, const Stack& c, I p, I rows, I depth, I columns, bool add) {
  for (I column = 0; column < columns; column += 32) {
    const float* right = b.at(p, 0, column);
    const float* ahead = right + 2 * b.panel;
    for (I row = 0; row < rows; row += 8)
      block<TRANSPOSED>(TRANSPOSED ? a.at(p, 0, row) : a.at(p, row, 0), TRANSPOSED ? 256 : a.panel, right, b.panel,
                        c.at(p, row, column), c.panel, depth, add, ahead, (rows + 255) / rows);
  }
}

// H and W are the input's. `pixel` is the tile's first in the input, and `output` its first in the output.
template <class F>
struct Tile {
  static constexpr int STEP = 4 * F::STRIDE;
  I y, x, pixel, output;
  Tile(I index, I H, I W) : y(index / (W / STEP) % (H / STEP) * STEP), x(index % (W / STEP) * STEP) {
    I row = index / (W / STEP) * STEP;
    pixel = row * W + x, output = (row / F::STRIDE * W + x) / F::STRIDE;
  }
  bool has(int i, int j, I H, I W) const {
    return (i > 0 || y > 0) && (i <= STEP || y + STEP < H) && (j > 0 || x > 0) && (j <= STEP || x + STEP < W);
  }
};

template <class F, int S = F::SIDE>
static void transform_weights(const float* w, const Stack& u, I rows, I columns) {  // w is [rows, 3, 3, columns]
#pragma omp for
  for (I first = 0; first < columns; first += 16)
    for (I row = 0; row < rows; row++)
      for (I c = first; c < first + 16; c += 16) {
        float* to = u.at(0, row, c);
        both_axes<3, S, F::weight_of>([&](int i, int j) { return load(w + (row * 9 + i * 3 + j) * columns + c); },
                                   [&](int i, int j, V v) { store(to + (i * S + j) * u.stride, v); });
      }
}

template <class F, int S = F::SIDE>
static void transform_inputs(const float* x, const Stack& v, I first, I count, I H, I W, I C) {
#pragma omp for
  for (I t = 0; t < count; t++) {
    Tile<F> tile(first + t, H, W);
    const float* corner = x + (tile.pixel - W - 1) * C;
    for (I c = 0; c < C; c += 16) {
      float* to = v.at(0, t, c);
      both_axes<S, S, F::input_of>(
          [&](int i, int j) { return tile.has(i, j, H, W) ? fetch(corner + (i * W + j) * C + c, 4 * F::STRIDE * C) : V{}; },
          [&](int i, int j, V value) { put(to + (i * S + j) * v.stride, value, 16); });
    }
  }
}

// w is [C, 3, 3, K]. The tiles are taken T at a time, and both T and their number are multiples of 16.
template <class F, int S = F::SIDE>
static void forward(const float* x, const float* w, float* y, I N, I H, I W, I C, I K, I T) {
  Stack u(0, C, K), v(1, T, C), m(2, T, K);
#pragma omp parallel
  {
    transform_weights<F>(w, u, C, K);
    for (I first = 0, tiles = N * H * W / (16 * F::STRIDE * F::STRIDE); first < tiles; first += T) {
      I count = std::min(T, tiles - first);
      transform_inputs<F>(x, v, first, count, H, W, C);
#pragma omp for
      for (I p = 0; p < S * S; p++) product<false>(v, u, m, p, count, C, K, false);
#pragma omp for nowait
      for (I t = 0; t < count; t++) {
        float* corner = y + Tile<F>(first + t, H, W).output * K;
        for (I k = 0; k < K; k += 16) {
          const float* from = m.at(0, t, k);
          both_axes<S, 4, F::output_of>([&](int i, int j) { return fetch(from + (i * S + j) * m.stride, 16); },
                                     [&](int i, int j, V value) { put(corner + (i * (W / F::STRIDE) + j) * K + k, value, 4 * K); });
        }
      }
    }
  }
}

// w and dw are [K, 3, 3, C].
template <class F, int S = F::SIDE>
static void backward(const float* x, const float* w, const float* dy, float* dx, float* dw,
                         I N, I H, I W, I C, I K, I T) {
  Stack u(0, K, C), v(1, T, C), m(2, T, K), du(3, K, C);
#pragma omp parallel
  {
    transform_weights<F>(w, u, K, C);
    for (I first = 0, tiles = N * H * W / (16 * F::STRIDE * F::STRIDE); first < tiles; first += T) {
      I count = std::min(T, tiles - first);
#pragma omp for nowait
      for (I t = 0; t < count; t++) {
        const float* corner = dy + Tile<F>(first + t, H, W).output * K;
        for (I k = 0; k < K; k += 16) {
          float* to = m.at(0, t, k);
          both_axes<4, S, F::output_back>([&](int i, int j) { return fetch(corner + (i * (W / F::STRIDE) + j) * K + k, 4 * K); },
                                       [&](int i, int j, V value) { put(to + (i * S + j) * m.stride, value, 16); });
        }
      }
      transform_inputs<F>(x, v, first, count, H, W, C);
#pragma omp for
      for (I p = 0; p < S * S; p++) {
        product<true>(m, v, du, p, K, count, C, first > 0);
        product<false>(m, u, v, p, count, K, C, false);
      }
      // Tiles overlap, so threads share out the channels. A pixel that an earlier tile wrote is added to.
#pragma omp for
      for (I half = 0; half < C; half += C / 2)
        for (I t = 0; t < count; t++) {
          Tile<F> tile(first + t, H, W);
          float* corner = dx + (tile.pixel - W - 1) * C;
          for (I c = half; c < half + C / 2; c += 16) {
            const float* from = v.at(0, t, c);
            both_axes<S, S, F::input_back>([&](int i, int j) { return fetch(from + (i * S + j) * v.stride, 16); },
                                        [&](int i, int j, V value) {
                                          if (!tile.has(i, j, H, W)) return;
                                          float* to = corner + (i * W + j) * C + c;
                                          bool written = (i < 3 - F::STRIDE && tile.y > 0) || (j < 3 - F::STRIDE && tile.x > 0);
                                          put(to, written ? load(to) + value : value, 4 * F::STRIDE * C);
                                        });
          }
        }
    }
#pragma omp for
    for (I first = 0; first < C; first += 16)
      for (I k = 0; k < K; k++)
        for (I c = first; c < first + 16; c += 16) {
          const float* from = du.at(0, k, c);
          both_axes<S, 3, F::weight_back>([&](int i, int j) { return load(from + (i * S + j) * du.stride); },
                                       [&](int i, int j, V value) { store(dw + (k * 9 + i * 3 + j) * C + c, value); });
        }
  }
}

extern "C" void conv_forward(const float* x, const float* w, float* y, I N, I H, I W, I C, I K, I stride, I T) {
  (stride == 1 ? forward<Stride1> : forward<Stride2>)(x, w, y, N, H, W, C, K, T);
}

extern "C" void conv_backward(const float* x, const float* w, const float* dy, float* dx, float* dw,
                              I N, I H, I W, I C, I K, I stride, I T) {
  (stride == 1 ? backward<Stride1> : backward<Stride2>)(x, w, dy, dx, dw, N, H, W, C, K, T);
}
