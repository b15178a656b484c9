// The matrix product under both losses, the steps that feed it, and the backward pass's scaling.
#include <array>
#include <utility>

#include "cpu.h"

namespace langguide::cpu {
namespace {

constexpr int64_t kDepth = 512;  // the most terms that a tile sums in its registers
constexpr int64_t kTileColumns = kVectors * kLanes;

// A tile of R rows by V vectors. Its loops are unrolled whole, so that the sums stay in registers.
// Meanwhile it fetches the rows of `a` that the next tile reads, and 4 * depth floats from `ahead`.
template <int R, int V>
void tile(const Left& left, const float* b, int64_t depth, float* out, int64_t out_stride, bool add,
          const float* ahead) {
  const int64_t row_stride = left.row_stride, depth_stride = left.depth_stride;
  const float* a = left.data;
  Vector sums[R * V] = {};
  const auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < R * V; ++i) sums[i] += a[i / V * row_stride] * load(b + i % V * kLanes);
    a += depth_stride;
    b += kPanel;
  };
  for (int64_t fours = depth / 4; fours > 0; --fours, ahead += 16) {
    const float* below = a + (R + (fours & 3)) * row_stride;
    __builtin_prefetch(below, 0, 2);
    __builtin_prefetch(below + 2 * row_stride, 0, 2);
    __builtin_prefetch(ahead, 0, 2);
    step(), step(), step(), step();
  }
#pragma GCC unroll 1
  for (int64_t rest = depth % 4; rest > 0; --rest) step();
  if (add) {
#pragma GCC unroll 24
    for (int i = 0; i < R * V; ++i) sums[i] += load(out + i / V * out_stride + i % V * kLanes);
  }
#pragma GCC unroll 24
  for (int i = 0; i < R * V; ++i) store(out + i / V * out_stride + i % V * kLanes, sums[i]);
}

template <int... I>
constexpr auto all_tiles(std::integer_sequence<int, I...>) {
  return std::array{tile<I / kVectors + 1, I % kVectors + 1>...};
}
constexpr auto kTiles = all_tiles(std::make_integer_sequence<int, kTileRows * kVectors>());

// The lanes of a and b in turn, from lane `First` of each.
template <int First, int... I>
Vector interleave(Vector a, Vector b, std::integer_sequence<int, I...>) {
  return Vector{(I % 2 ? b : a)[First + I / 2]...};
}

// Transposes a square in registers: interleaving its two halves log2(kLanes) times does that.
template <class Read>
void transpose_square(Read read, float* to, int64_t to_stride) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
  Vector rows[kLanes], mixed[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = read(i);
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[kLanes / 2 + i], kEach);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[kLanes / 2 + i], kEach);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
}

}  // namespace

void multiply(const Product& p) {
  // Tiles of nearly equal height: a last tile of one or two rows would leave the multipliers waiting.
  const int64_t tiles = ceil_div(p.rows, kTileRows), low = p.rows / tiles, taller = p.rows % tiles;
  for (int64_t k = 0; k < p.depth; k += kDepth) {
    const int64_t depth = std::min(kDepth, p.depth - k);
    const float *panel = p.panel + k * kPanel, *next = k + depth < p.depth ? panel + depth * kPanel : p.next;
    const bool add = p.add || k > 0;
    for (int64_t index = 0, row = 0, height; index < tiles; ++index, row += height) {
      height = low + (index < taller);
      const Left left = p.left.at(row, k);
      const float* ahead = (next ? next : panel) + index % (kPanel / 4) * 4 * depth;
      const int64_t columns = p.lower ? std::min(p.columns, whole_vectors(row + height)) : p.columns;
      for (int64_t column = 0; column < columns; column += kTileColumns) {
        const int64_t count = std::min(kTileColumns, columns - column);
        const auto run = kTiles[(height - 1) * kVectors + (count - 1) / kLanes];
        float* out = p.out + row * p.out_stride + column;
        if (count % kLanes == 0) {
          run(left, panel + column, depth, out, p.out_stride, add, ahead);
          continue;
        }
        float edge[kTileRows][kTileColumns];
        run(left, panel + column, depth, edge[0], kTileColumns, false, ahead);
        for (int64_t r = 0; r < height; ++r, out += p.out_stride)
          for (int64_t c = 0; c < count; ++c) out[c] = add ? out[c] + edge[r][c] : edge[r][c];
      }
    }
  }
}

// Over enough registers to hide the latency of each addition.
template <class T>
T dot(const float* a, const float* b, int64_t count) {
  constexpr int kWays = 4 * sizeof(Vector) / sizeof(T);
  T sums[kWays] = {};
  int64_t i = 0;
  for (; i + kWays <= count; i += kWays)
    for (int way = 0; way < kWays; ++way) sums[way] += T(a[i + way]) * T(b[i + way]);
  for (int way = 0; i + way < count; ++way) sums[way] += T(a[i + way]) * T(b[i + way]);
#pragma GCC unroll 6
  for (int half = kWays / 2; half > 0; half /= 2)
    for (int way = 0; way < half; ++way) sums[way] += sums[half + way];
  return sums[0];
}
template float dot(const float*, const float*, int64_t);
template double dot(const float*, const float*, int64_t);

float inverse_length_of(const float* row, int64_t width) {
  if (!row) return 0;
  const float squares = dot<float>(row, row, width);
  return inverse_length(is_moderate(squares) ? squares : dot<double>(row, row, width));
}

void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to, int64_t to_stride) {
  const int64_t even_rows = rows / kLanes * kLanes, even_columns = columns / kLanes * kLanes;
  for (int64_t c = 0; c < even_columns; c += kLanes)
    for (int64_t r = 0; r < even_rows; r += kLanes)
      transpose_square([&](int i) { return load(from + (r + i) * from_stride + c); }, to + c * to_stride + r,
                       to_stride);
  for (int64_t c = even_rows < rows ? 0 : even_columns; c < columns; ++c)
    for (int64_t r = c < even_columns ? even_rows : 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
}

void pack_columns(Left from, const float* factors, int64_t rows, int64_t depth, float* panel) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    float own[kLanes];
    copy_scaled(factors + first, 1, std::min<int64_t>(kLanes, rows - first), own);
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes)
      transpose_square([&](int i) { return own[i] == 0 ? Vector{} : own[i] * load(from.at(first + i, k).data); },
                       panel + k * kPanel + first, kPanel);
    for (; k < depth; ++k)
      for (int i = 0; i < kLanes; ++i)
        panel[k * kPanel + first + i] = own[i] == 0 ? 0 : own[i] * *from.at(first + i, k).data;
  }
}

void scale(const Scaling& job, Context& context) {
  if (!job.size) return;
  const int64_t parts = workers_for(job.size * kStep, context);
  parallel(parts, job.size * kStep, context, [&](int64_t part, int64_t) {
    const float weight = *job.weight, *gradient = job.gradient;
    const int64_t start = job.size * part / parts, end = job.size * (part + 1) / parts;
    if (job.type == Type::bfloat16) {
      uint16_t* out = static_cast<uint16_t*>(job.out);
      for (int64_t i = start; i < end; ++i) out[i] = to_bfloat16(weight * gradient[i]);
    } else {
      float* out = static_cast<float*>(job.out);
      for (int64_t i = start; i < end; ++i) out[i] = weight * gradient[i];
    }
  });
}

}  // namespace langguide::cpu
