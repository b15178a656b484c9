// The alignment loss of bfloat16 features, through the N x N matrices, with the CPU's bfloat16 products.
//
// The features enter both products exactly, and the text stays float32. Only the weights of the gradient are rounded.
#include "bfloat16.h"

namespace langguide::cpu {
namespace {

// The measured rows, and their levelled values in pairs. Rows of zeros pad the batch to whole vectors.
struct Features {
  const int64_t count, depth;
  std::vector<Row> rows;
  const Rows pairs;  // of neighbouring columns
  float *inverse, *rest;

  Features(const Batch& p, Context& context)
      : count(whole_vectors(p.rows)),
        depth(whole_vectors(ceil_div(p.width, 2))),
        rows(count),
        pairs(count, depth, context),
        inverse(context.take<float>(count)),
        rest(context.take<float>(count)) {
    parallel_rows(count, count * p.width * kStep, context, [&](int64_t start, int64_t some) {
      for (int64_t i = start; i < start + some; ++i) read(p, i);
    });
  }

  void read(const Batch& p, int64_t i) {
    const Row row = measure_row(p, i);
    rows[i] = row;
    inverse[i] = row.power * row.rest;
    rest[i] = row.rest;
    pack_row([row](int64_t d, int64_t some) { return row.at(d, some); }, p.width, pairs[i]);
  }
};

// The cosines between the rows. It computes the lower triangle, a band of columns at a time, and mirrors it.
Rows cosines(const Features& x, Context& context) {
  constexpr int64_t kBand = 32, kChunk = 256;
  const int64_t n = x.count, work = n * n * x.depth;
  const Rows out(n, n, context);
  parallel(ceil_div(n, kBand), work, context, [&](int64_t band, int64_t) {
    const int64_t first = band * kBand, count = std::min(kBand, n - first), below = first + count;
    alignas(64) float columns[kChunk * kBand];
    for (int64_t k = 0; k < x.depth; k += kChunk) {
      const int64_t depth = std::min(kChunk, x.depth - k);
      transpose(x.pairs[first] + k, x.pairs.stride, count, depth, columns, kBand);
      multiply_pairs({.rows = n - first,
                      .depth = depth,
                      .columns = count,
                      .left = {x.pairs[first] + k, x.pairs.stride},
                      .right = {columns, kBand},
                      .out = {out[first] + first, out.stride},
                      .add = k > 0});
    }
    for (int64_t i = first; i < n; ++i)
      for (int64_t j = first; j < below; ++j) out[i][j] *= x.rest[i] * x.rest[j];
    transpose(out[below] + first, out.stride, n - below, count, out[first] + below, out.stride);
  });
  return out;
}

// Rounds each row of weights, in place, to pairs that apply to the levelled rows. A row's weight on itself is often
// the largest and cancels the others, so it is taken out first, and returned in float32.
const float* round_weights(const Batch& p, const Features& x, const Rows& weights, Context& context) {
  const int64_t n = p.rows;
  float* diagonal = context.take<float>(n);
  parallel_rows(n, n * n * kStep, context, [&](int64_t start, int64_t count) {
    for (int64_t i = start; i < start + count; ++i) {
      float* row = weights[i];
      diagonal[i] = row[i] * x.rest[i];
      row[i] = 0;
      pack_row([&](int64_t j, int64_t some) { return load(row + j, some) * load(x.rest + j, some); }, n, row);
    }
  });
  return diagonal;
}

// The weighted sums of the levelled rows, a strip of columns at a time. Each row's power of two comes last: among the
// weights, it could take their products out of range.
void write_gradient(const Batch& p, const Features& x, const Rows& weights, Context& context) {
  constexpr int64_t kStrip = 256;
  const float* diagonal = round_weights(p, x, weights, context);
  const int64_t n = x.count, depth = n / 2, strips = ceil_div(p.width, kStrip), work = n * depth * p.width;
  const int64_t workers = std::min(strips, workers_for(work, context));
  const Rows scratch(workers * depth, kStrip, context), sums(workers * n, kStrip, context);
  parallel(strips, work, context, [&](int64_t strip, int64_t worker) {
    const int64_t first = strip * kStrip, columns = std::min(kStrip, p.width - first);
    for (int64_t k = 0; k < depth; ++k) {
      const Row even = x.rows[2 * k], odd = x.rows[2 * k + 1];
      float* pairs = scratch[worker * depth + k];
      each_vector(columns, [&](int64_t d, int64_t some) {
        store(pairs + d, pair(even.at(first + d, some), odd.at(first + d, some)));
      });
    }
    multiply_pairs({.rows = n,
                    .depth = depth,
                    .columns = columns,
                    .left = {weights.data, weights.stride},
                    .right = {scratch[worker * depth], scratch.stride},
                    .out = {sums[worker * n], sums.stride}});
    for (int64_t i = 0; i < p.rows; ++i) {
      const Row row = x.rows[i];
      const float own = diagonal[i];
      const float* others = sums[worker * n + i];
      float* out = p.gradient + i * p.width + first;
      each_vector(columns, [&](int64_t d, int64_t some) {
        const Vector sum = load(others + d, some) + own * row.at(first + d, some);
        store(out + d, row.power == 0 ? Vector{} : row.power * sum, some);
      });
    }
  });
}

}  // namespace

void alignment_bfloat16(const Alignment& p, Context& context) {
  const Classes classes(p);
  const Directions text = class_text(p, classes, context);
  const Features x(p, context);
  const float* size = sizes_of(x.inverse, p.rows, p.cosine, context);
  RowTerms* terms = context.take<RowTerms>(p.rows);
  const Rows weights = cosines(x, context);
  cosines_to_weights(p, x.rest, size, classes, text, weights, terms, context);
  write_gradient(p, x, weights, context);
  *p.loss = total_loss(terms, p.rows);
}

}  // namespace langguide::cpu
