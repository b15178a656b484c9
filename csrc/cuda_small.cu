// Both losses and their gradients in two launches, for batches of the papers' size, where launching is the cost.
//
// `products` cuts each loss's matrix of dot products into tiles, a block each, and leaves each tile's row sums.
// `gradients` adds those up, turns the matrix into weights, and takes weighted sums of rows.
// In both, the first blocks work on the alignment loss and the rest on the Gaussian loss.
// Tiles get shorter, and strips narrower, until each loss has a block for every multiprocessor.
// The sums are float32: most cards run float64 at 1/32 or 1/64 of its rate.
#include "cuda_tools.h"

namespace langguide::gpu {
namespace {

constexpr int kAhead = 4;  // loads that a loop keeps in flight

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

__device__ const Four<float> kZeros{};

// Four neighbours in one load. Zeros stand in for a null row and past its end. It chooses an address, and does not
// branch: in a branch each load would be waited for before the next began.
template <class T>
__device__ Four<float> load_four(const T* row, int64_t column, int64_t width) {
  const void* place = row && column < width ? static_cast<const void*>(row + column) : &kZeros;
  const Four<T> four = *static_cast<const Four<T>*>(place);
  return {float(four.at[0]), float(four.at[1]), float(four.at[2]), float(four.at[3])};
}

__device__ void store_four(float* row, int64_t column, int64_t width, Four<float> four) {
  if (column < width) *reinterpret_cast<Four<float>*>(row + column) = four;
}

// 1 / |row|, by a whole warp.
template <class T>
__device__ float measure_row(const T* row, int64_t width) {
  float squares = 0;
#pragma unroll 1
  for (int64_t start = 4 * lane_index(); start < width; start += kAhead * 4 * kLanes) {
#pragma unroll
    for (int step = 0; step < kAhead; ++step) {
      const Four<float> four = load_four(row, start + step * 4 * kLanes, width);
#pragma unroll
      for (float x : four.at) squares += x * x;
    }
  }
  return inverse_length_of(row, width, warp_sum(squares));
}

// A softmax over some of the classes. Sums are relative to e^most.
struct alignas(16) Softmax {
  float most, total;
  float radial;  // the weighted sum of z . d logit / dz
  float target;  // z . mean of the row's own class
};

// How a loss is cut into blocks.
struct Plan {
  int height;  // rows in a tile, which has a column for each warp
  int lanes;   // threads across a strip, with four columns each
  int tiles_across, strips_across, tiles, strips;
};

Plan plan_for(const Batch& p, int64_t columns) {
  const int across = int(ceil_div(columns, kWarps)), bands = int(ceil_div(p.rows, kWarps));
  int height = kWarps, lanes = kLanes;
  while (height > 1 && ceil_div(p.rows, height) * across < kProcessors) height /= 2;
  while (lanes > 4 && bands * ceil_div(p.width, 4 * lanes) < kProcessors) lanes /= 2;
  const int strips = int(ceil_div(p.width, 4 * lanes));
  return {height, lanes, across, strips, int(ceil_div(p.rows, height)) * across, bands * strips};
}

// A row's sums over one tile. Its sizes are relative to the tile's longest column, since no block sees them all.
struct alignas(16) TileSums : RowSums<float> {};

struct AlignmentJob : Alignment {
  Plan plan;
  float *g, *t;                   // [rows, rows]: the cosines of the features, and of their text
  float *inverse, *text_inverse;  // [rows]
  TileSums* sums;                 // [tiles across, rows]
};

struct GaussianJob : Gaussian {
  Plan plan;
  float* logits;     // [rows, classes]
  float* inverse;    // [rows]
  Softmax* softmax;  // [tiles across, rows]
};

// Where a block's tile lies, and which entry of it a thread finishes. Threads past its last row have none.
struct Place {
  int tile, top, height, left, row, column;
  bool real;

  __device__ Place(const Batch& p, const Plan& plan, int block, int64_t columns)
      : tile(block % plan.tiles_across),
        top(block / plan.tiles_across * plan.height),
        height(plan.height),
        left(tile * kWarps),
        row(top + threadIdx.x / kWarps),
        column(left + threadIdx.x % kWarps),
        real(row < top + height && row < p.rows && column < columns) {}
};

// 1 / length of each of the tile's rows, a warp to each. The first tile across also writes them to `saved`.
template <class Row>
__device__ void measure(const Batch& p, const Place& place, int64_t width, Row row, float* inverse, float* saved) {
  const int own = place.top + warp_index();
  const bool real = warp_index() < place.height && own < p.rows;
  const float found = measure_row(real ? row(own) : nullptr, width);
  if (lane_index() == 0) inverse[warp_index()] = found;
  if (lane_index() == 0 && real && place.tile == 0) saved[own] = found;
  __syncthreads();
}

// This thread's entry of the tile: unit row . (factor * column), with the unit row squared if `Square`.
// Each warp is given one column, and sums it against all the rows.
template <bool Square, class Row, class T>
__device__ float tile_product(const Place& place, int64_t width, Row row, const float* inverse, const T* column,
                              float factor) {
  __shared__ float entries[kWarps][kWarps];
  decltype(row(0)) rows[kWarps];
  float sums[kWarps] = {};
#pragma unroll
  for (int r = 0; r < kWarps; ++r) rows[r] = row(r < place.height ? place.top + r : kSmallRows);  // null past the end
  for (int64_t start = 4 * lane_index(); start < width; start += 4 * kLanes) {
    const Four<float> theirs = load_four(column, start, width);
    Four<float> mine[kWarps];
#pragma unroll
    for (int r = 0; r < kWarps; ++r) mine[r] = load_four(rows[r], start, width);  // all in flight together
#pragma unroll
    for (int r = 0; r < kWarps; ++r) {
      if (r >= place.height) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float unit = inverse[r] * mine[r].at[i];
        sums[r] += (Square ? unit * unit : unit) * (factor * theirs.at[i]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kWarps; ++r) {
    const float sum = r < place.height ? warp_sum(sums[r]) : 0;
    if (lane_index() == 0) entries[r][warp_index()] = sum;
  }
  __syncthreads();
  const float entry = place.real ? entries[place.row - place.top][place.column - place.left] : 0;
  __syncthreads();
  return entry;
}

// This thread's cosine, and that times its column's size within the tile.
struct Similarity {
  float cosine, scaled;
};

template <class Row>
__device__ Similarity similarity(const Alignment& p, const Place& place, int64_t width, Row row, float* saved) {
  __shared__ float inverse[kWarps], column_inverse[kWarps];
  const auto* column = row(place.left + warp_index());
  const float factor = measure_row(column, width);
  if (lane_index() == 0) column_inverse[warp_index()] = factor;
  measure(p, place, width, row, inverse, saved);
  const float own = column_inverse[place.column - place.left];
  const float cosine = tile_product<false>(place, width, row, inverse, column, factor);
  return {cosine, cosine * size_of(own, warp_least<kWarps>(own), p.cosine)};
}

// The text vector of a row's label, or null if it takes no part.
__device__ const float* text_row(const Alignment& p, int64_t row) {
  const int64_t label = label_of(p, row);
  return label < 0 ? nullptr : p.text + label * p.text_width;
}

template <class T>
__device__ void alignment_tile(const AlignmentJob& p, int block) {
  const Place place(p, p.plan, block, p.rows);
  const Similarity g = similarity(p, place, p.width, [&](int i) { return input_row<T>(p, i); }, p.inverse);
  const Similarity t = similarity(p, place, p.text_width, [&](int i) { return text_row(p, i); }, p.text_inverse);
  const RowSums<float> sums{warp_sum<kWarps>(g.scaled * g.scaled), warp_sum<kWarps>(t.scaled * t.scaled),
                            warp_sum<kWarps>(g.scaled * t.scaled)};
  if (!place.real) return;
  p.g[place.row * p.rows + place.column] = g.cosine;
  p.t[place.row * p.rows + place.column] = t.cosine;
  if (place.column == place.left) p.sums[place.tile * p.rows + place.row] = {sums};
}

template <class T>
__device__ void gaussian_tile(const GaussianJob& p, int block) {
  __shared__ float inverse[kWarps];
  const Place place(p, p.plan, block, p.classes);
  const auto row = [&](int i) { return input_row<T>(p, i); };
  const auto of_class = [&](const float* table) {
    const int k = place.left + warp_index();
    return k < p.classes ? table + k * p.width : nullptr;
  };
  measure(p, place, p.width, row, inverse, p.inverse);
  const float linear = p.tau * tile_product<false>(place, p.width, row, inverse, of_class(p.mean), 1);
  const float square = p.tau * p.tau * tile_product<true>(place, p.width, row, inverse, of_class(p.var), 1);
  const float logit = place.column < p.classes ? linear + square / 2 : -INFINITY;
  const float most = warp_max<kWarps>(logit), weight = expf(logit - most);
  const Softmax part{most, warp_sum<kWarps>(weight), warp_sum<kWarps>(weight * (linear + square)),
                     warp_sum<kWarps>(place.column == label_of(p, place.row) ? linear : 0)};
  if (!place.real) return;
  p.logits[place.row * p.classes + place.column] = logit;
  if (place.column == place.left) p.softmax[place.tile * p.rows + place.row] = part;
}

__global__ void __launch_bounds__(kThreads) products(const AlignmentJob alignment, const GaussianJob gaussian) {
  const int block = blockIdx.x, split = alignment.plan.tiles;
  if (block < split) {
    with_type(alignment.type, [&](auto zero) { alignment_tile<decltype(zero)>(alignment, block); });
  } else {
    with_type(gaussian.type, [&](auto zero) { gaussian_tile<decltype(zero)>(gaussian, block - split); });
  }
}

struct RowNotes {
  RowScales scales;
  float radial;
};

// A block of `gradients` makes one strip of kWarps rows of a gradient, a row to each warp.
struct Shared {
  float weights[kWarps][kSmallClasses];
  union {  // first what each row's thread found out about it, and then the warps' parts of a sum
    RowNotes notes[kSmallRows];
    Softmax softmax[kSmallRows];
    Four<float> parts[kWarps][kWarps][kLanes];
  };
};
static_assert(kSmallRows <= kSmallClasses);

__device__ int strip_row(const Plan& plan, int block) { return block / plan.strips_across * kWarps + warp_index(); }

__device__ int64_t strip_column(const Plan& plan, int block) {
  return 4 * (int64_t(block % plan.strips_across) * plan.lanes + lane_index() % plan.lanes);
}

// This thread's four columns of sum_k weights[warp][k] factor(k) row(k), for a null row(k) counting as zeros. So that
// a row is read once, each group of `lanes` threads sums its share of the k for all the block's rows; then they trade.
template <class Row, class Factor>
__device__ Four<float> weighted_sum(Shared& shared, int lanes, int count, int64_t column, int64_t width, Row row,
                                    Factor factor) {
  const int groups = kThreads / lanes;
  Four<float> sums[kWarps] = {};
  __syncthreads();  // the weights are written, and what lay in `parts` is read
  for (int first = threadIdx.x / lanes; first < count; first += kAhead * groups) {
    Four<float> loaded[kAhead];
    float factors[kAhead];
#pragma unroll
    for (int step = 0; step < kAhead; ++step) {
      const int k = first + step * groups;
      loaded[step] = load_four(row(k), column, width);
      factors[step] = factor(k < count ? k : 0);
    }
#pragma unroll
    for (int step = 0; step < kAhead; ++step) {
      const int k = first + step * groups;
#pragma unroll
      for (int r = 0; r < kWarps; ++r) {
        const float weight = k < count ? shared.weights[r][k] : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[r].at[i] += weight * (factors[step] * loaded[step].at[i]);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kWarps; ++r) shared.parts[r][warp_index()][lane_index()] = sums[r];
  __syncthreads();
  Four<float> total{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Four<float> part = shared.parts[warp_index()][warp][lane_index()];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
  }
  for (int distance = kLanes / 2; distance >= lanes; distance /= 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total.at[i] += exchange(total.at[i], distance);
  }
  return total;
}

// What a block's threads find out about the batch's rows, a row each.
struct OwnRow {
  RowSums<float> sums;
  float size, text_size;
};

__device__ OwnRow add_tiles(const AlignmentJob& p) {
  __shared__ float largest[kSmallRows / kWarps], text_largest[kSmallRows / kWarps];  // the sizes, in each tile
  const int n = int(p.rows), own = threadIdx.x;
  const float inverse = own < n ? p.inverse[own] : 0, text_inverse = own < n ? p.text_inverse[own] : 0;
  const float size = size_of(inverse, block_least(inverse), p.cosine);
  const float text_size = size_of(text_inverse, block_least(text_inverse), p.cosine);
  const float most = warp_max<kWarps>(size), text_most = warp_max<kWarps>(text_size);
  if (own % kWarps == 0) {
    largest[own / kWarps] = most;
    text_largest[own / kWarps] = text_most;
  }
  __syncthreads();
  RowSums<float> sums{};
  const int tiles = own < n ? p.plan.tiles_across : 0;
#pragma unroll 8
  for (int tile = 0; tile < tiles; ++tile) {
    const TileSums part = p.sums[tile * n + own];
    const float g = largest[tile], t = text_largest[tile];
    sums = {sums.gg + part.gg * g * g, sums.tt + part.tt * t * t, sums.gt + part.gt * g * t};
  }
  return {sums, size, text_size};
}

// One block sums the squared differences themselves. In float32 the rows' sums would cancel close to convergence.
__device__ void alignment_loss(const AlignmentJob& p) {
  __shared__ float to_unit[kSmallRows], text_to_unit[kSmallRows];
  const int n = int(p.rows), j = threadIdx.x;
  const OwnRow own = add_tiles(p);
  to_unit[j] = p.cosine ? 1 : inverse_root(own.sums.gg);
  text_to_unit[j] = p.cosine ? 1 : inverse_root(own.sums.tt);
  __syncthreads();
  float squares = 0;
  const int rows = j < n ? n : 0;
#pragma unroll 16
  for (int i = 0; i < rows; ++i) {
    const float difference = p.g[i * n + j] * own.size * to_unit[i] - p.t[i * n + j] * own.text_size * text_to_unit[i];
    squares += difference * difference;
  }
  const float total = block_sum(squares), kept = kept_rows(p);
  if (j == 0) *p.loss = total / (kept * kept);
}

template <class T>
__device__ void alignment_strip(const AlignmentJob& p, int block, Shared& shared) {
  const int n = int(p.rows), row = strip_row(p.plan, block);
  const int64_t column = strip_column(p.plan, block);
  const OwnRow own = add_tiles(p);
  const RowTerms terms = row_terms(own.sums, p.cosine, kept_rows(p));
  shared.notes[threadIdx.x] = {{terms.a, terms.b, own.size, own.text_size}, terms.radial};
  __syncthreads();

  const RowNotes notes = shared.notes[row];
  for (int j = lane_index(); j < n; j += kLanes) {
    const float w = row < n ? pair_weight(notes.scales, shared.notes[j].scales, p.g[row * n + j], p.t[row * n + j]) : 0;
    shared.weights[warp_index()][j] = j == row ? w - notes.radial : w;
  }
  const auto input = [&](int j) { return input_row<T>(p, j); };
  Four<float> out = weighted_sum(shared, p.plan.lanes, n, column, p.width, input, [&](int j) { return p.inverse[j]; });
  if (row >= n || lane_index() >= p.plan.lanes) return;
  const float inverse = p.inverse[row];
#pragma unroll
  for (int i = 0; i < 4; ++i) out.at[i] = inverse == 0 ? 0 : inverse * out.at[i];
  store_four(p.gradient + row * p.width, column, p.width, out);
}

template <class T>
__device__ void gaussian_strip(const GaussianJob& p, int block, Shared& shared) {
  const int n = int(p.rows), classes = int(p.classes), row = strip_row(p.plan, block);
  const int64_t column = strip_column(p.plan, block);
  Softmax all{-INFINITY, 0, 0, 0};
  for (int tile = 0; tile < p.plan.tiles_across && int(threadIdx.x) < n; ++tile) {
    const Softmax part = p.softmax[tile * n + threadIdx.x];
    const float most = fmaxf(all.most, part.most), old = expf(all.most - most), fresh = expf(part.most - most);
    all = {most, all.total * old + part.total * fresh, all.radial * old + part.radial * fresh,
           all.target + part.target};
  }
  const float kept = kept_rows(p);
  if (block == 0) {
    const float loss = block_sum(label_of(p, threadIdx.x) < 0 ? 0 : all.most - all.target + logf(all.total));
    if (threadIdx.x == 0) *p.loss = loss / kept;
  }
  shared.softmax[threadIdx.x] = all;
  __syncthreads();

  const Softmax own = shared.softmax[row];
  for (int k = lane_index(); k < classes; k += kLanes)
    shared.weights[warp_index()][k] = row < n ? expf(p.logits[row * classes + k] - own.most) / own.total : 0;
  const auto average = [&](const float* table) {
    const auto of_class = [&](int k) { return k < classes ? table + k * p.width : nullptr; };
    return weighted_sum(shared, p.plan.lanes, classes, column, p.width, of_class, [](int) { return 1.f; });
  };
  const Four<float> mean = average(p.mean), var = average(p.var);
  if (row >= n || lane_index() >= p.plan.lanes) return;
  const int64_t label = label_of(p, row);
  const Four<float> x = load_four(input_row<T>(p, row), column, p.width);
  const Four<float> target = load_four(label < 0 ? nullptr : p.mean + label * p.width, column, p.width);
  const float factor = p.tau * p.inverse[row], radial = (own.radial / own.total - own.target) / (p.tau * p.tau);
  Four<float> out;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float z = factor * x.at[i];
    out.at[i] = factor / kept * (mean.at[i] - target.at[i] + z * (var.at[i] - radial));
  }
  store_four(p.gradient + row * p.width, column, p.width, out);
}

// The alignment loss has one block more than its strips, for its value.
ANYWHERE int gradient_blocks(const AlignmentJob& p) { return p.rows ? 1 + p.plan.strips : 0; }

__global__ void __launch_bounds__(kThreads) gradients(const AlignmentJob alignment, const GaussianJob gaussian) {
  __shared__ Shared shared;
  const int block = blockIdx.x, split = gradient_blocks(alignment);
  if (block >= split) {
    with_type(gaussian.type, [&](auto zero) { gaussian_strip<decltype(zero)>(gaussian, block - split, shared); });
  } else if (block > 0) {
    with_type(alignment.type, [&](auto zero) { alignment_strip<decltype(zero)>(alignment, block - 1, shared); });
  } else {
    alignment_loss(alignment);
  }
}

}  // namespace

void small_losses(const Alignment& alignment, const Gaussian& gaussian, Context& context) {
  const int64_t n = alignment.rows, m = gaussian.rows, classes = gaussian.classes;
  if (n + m == 0) return;
  const Plan square = plan_for(alignment, n), wide = plan_for(gaussian, classes);
  const auto floats = [&](int64_t count) { return context.take<float>(count); };
  TileSums* sums = context.take<TileSums>(square.tiles_across * n);
  const AlignmentJob first{alignment, square, floats(n * n), floats(n * n), floats(n), floats(n), sums};
  Softmax* softmax = context.take<Softmax>(wide.tiles_across * m);
  const GaussianJob second{gaussian, wide, floats(m * classes), floats(m), softmax};
  launch(products, square.tiles + wide.tiles, context, first, second);
  launch(gradients, gradient_blocks(first) + wide.strips, context, first, second);
}

}  // namespace langguide::gpu
