// The Gaussian text loss of bfloat16 embeddings, with the CPU's bfloat16 products.
//
// Each product rounds the tables as it goes, a cached piece at a time. A row's own class, whose terms are the largest
// and nearly cancel, takes no part in the products: it is added in float32.
#include <numeric>

#include "bfloat16.h"

namespace langguide::cpu {
namespace {

constexpr int64_t kRows = 128;    // the most in a block
constexpr int64_t kClasses = 32;  // rounded at a time for the logits
constexpr int64_t kStrip = 256;   // the columns rounded at a time for the gradient,
constexpr int64_t kDepth = 64;    // and the pairs of classes

// Up to kRows rows of the batch, and their scratch memory. With x a levelled row, z is scale * x.
struct Block {
  const Gaussian& p;
  Context& context;
  const int64_t height, class_pairs;
  const Rows queries;  // a column for each row: pairs of x and z x / 2
  const Rows logits;   // a column for each row, over its scale
  const Rows weights;  // the softmax's numerators, in pairs
  const Rows by_mean;  // weights times mean
  const Rows by_var;   // weights times var
  const Rows scratch;  // for each worker
  int64_t first = 0, rows = 0;
  Row x[kRows];
  float scale[kRows], own_linear[kRows], own_logit[kRows], most[kRows], others[kRows];

  Block(const Gaussian& p, int64_t workers, Context& context)
      : p(p),
        context(context),
        height(whole_vectors(std::min(kRows, p.rows))),
        class_pairs(ceil_div(p.classes, 2)),
        queries(p.width, height, context),
        logits(2 * class_pairs, height, context),
        weights(height, class_pairs, context),
        by_mean(height, p.width, context),
        by_var(height, p.width, context),
        scratch(workers, std::max(kClasses * Rows::stride_for(p.width), kDepth * Rows::stride_for(kStrip)), context) {}

  int64_t label(int64_t i) const { return i < rows ? p.labels[first + i] : kIgnore; }

  // Reads a vector of rows, from row `lane` on, and scores each against its own class.
  void expand(int64_t lane, float* spare) {
    const int64_t width = p.width, stride = Rows::stride_for(width);
    for (int64_t i = lane; i < lane + kLanes; ++i) x[i] = measure_row(p, first + i);
    for (int64_t i = lane; i < lane + kLanes; ++i) {
      const Row row = x[i];
      const int64_t own = std::max<int64_t>(label(i), 0);
      const float *mean = p.mean + own * width, *var = p.var + own * width, to_z = p.tau * row.rest;
      float* pairs = spare + (i - lane) * stride;
      Vector linear = {}, quadratic = {};
      each_vector(width, [&](int64_t d, int64_t some) {
        const Vector value = row.at(d, some), square = to_z / 2 * value * value;
        store(pairs + d, pair(value, square));
        linear += value * load(mean + d, some);
        quadratic += square * load(var + d, some);
      });
      scale[i] = to_z;
      own_linear[i] = to_z * sum_of(linear);
      own_logit[i] = own_linear[i] + to_z * sum_of(quadratic);
    }
    transpose(spare, stride, kLanes, width, queries.data + lane, queries.stride);
  }

  // The logits of the classes from k on.
  void score(int64_t k, float* spare) {
    const int64_t count = std::min(kClasses, p.classes - k), stride = Rows::stride_for(p.width);
    for (int64_t c = 0; c < count; ++c)
      pair_rows(p.mean + (k + c) * p.width, p.var + (k + c) * p.width, p.width, spare + c * stride);
    multiply_pairs({.rows = count,
                    .depth = p.width,
                    .columns = whole_vectors(rows),
                    .left = {spare, stride},
                    .right = {queries.data, queries.stride},
                    .out = {logits[k], logits.stride}});
  }

  // Turns a vector of rows' logits into the weights of the other classes.
  void weigh(int64_t lane) {
    const Vector factor = load(scale + lane);
    Vector highest = load(own_logit + lane), sum = {};
    for (int64_t k = 0; k < p.classes; ++k) {
      const Vector logit = factor * load(logits[k] + lane);
      store(logits[k] + lane, logit);
      highest = logit > highest ? logit : highest;
    }
    for (int64_t i = lane; i < lane + kLanes; ++i)
      if (label(i) != kIgnore) logits[label(i)][i] = -INFINITY;
    for (int64_t k = 0; k < p.classes; k += 2) {
      const Vector even = exp_of(load(logits[k] + lane) - highest);
      const Vector odd = k + 1 < p.classes ? exp_of(load(logits[k + 1] + lane) - highest) : Vector{};
      store(logits[k / 2] + lane, pair(even, odd));
      sum += even + odd;
    }
    transpose(logits.data + lane, logits.stride, class_pairs, kLanes, weights[lane], weights.stride);
    store(most + lane, highest);
    store(others + lane, sum);
  }

  // out = weights times the table, over the strip of columns from `start` on.
  void average(const float* table, int64_t start, const Rows& out, float* spare) {
    const int64_t columns = std::min(kStrip, p.width - start), stride = Rows::stride_for(kStrip);
    for (int64_t k = 0; k < class_pairs; k += kDepth) {
      const int64_t depth = std::min(kDepth, class_pairs - k);
      for (int64_t c = 0; c < depth; ++c) {
        const int64_t even = 2 * (k + c), odd = std::min(even + 1, p.classes - 1);  // a repeated row has no weight
        pair_rows(table + even * p.width + start, table + odd * p.width + start, columns, spare + c * stride);
      }
      multiply_pairs({.rows = whole_vectors(rows),
                      .depth = depth,
                      .columns = columns,
                      .left = {weights.data + k, weights.stride},
                      .right = {spare, stride},
                      .out = {out.data + start, out.stride},
                      .add = k > 0});
    }
  }

  // Turns the row's weighted sums into its gradient, and returns its loss.
  float finish(int64_t i, float kept) const {
    const int64_t width = p.width;
    float* out = p.gradient + (first + i) * width;
    if (label(i) == kIgnore) {
      std::fill_n(out, width, 0.f);
      return 0;
    }
    const Row row = x[i];
    const float *mean = p.mean + label(i) * width, *var = p.var + label(i) * width;
    const float *means = by_mean[i], *vars = by_var[i];
    const float own = expf(own_logit[i] - most[i]), other = others[i], total = own + other, to_z = scale[i];
    Vector along = {};
    each_vector(width, [&](int64_t d, int64_t some) {
      const Vector value = row.at(d, some);
      const Vector by_means = load(means + d, some) - other * load(mean + d, some);
      const Vector by_vars = load(vars + d, some) + own * load(var + d, some);
      const Vector by_z = by_means + to_z * value * by_vars;
      store(out + d, by_z, some);
      along += value * by_z;
    });
    const float radial = sum_of(along) * row.rest * row.rest, share = to_z / (kept * total);
    each_vector(width, [&](int64_t d, int64_t some) {
      const Vector across = load(out + d, some) - radial * row.at(d, some);
      store(out + d, row.power * (share * across), some);
    });
    return most[i] - own_linear[i] + logf(total);
  }

  // `work` is what its stages may share out between threads: zero keeps them on this one.
  void run(int64_t work, float kept, float* losses) {
    const auto stage = [&](int64_t count, int64_t step, auto task) {
      parallel(ceil_div(count, step), work, context,
               [&](int64_t index, int64_t worker) { task(index * step, scratch[worker]); });
    };
    stage(rows, kLanes, [&](int64_t lane, float* spare) { expand(lane, spare); });
    stage(p.classes, kClasses, [&](int64_t k, float* spare) { score(k, spare); });
    stage(rows, kLanes, [&](int64_t lane, float*) { weigh(lane); });
    stage(p.width, kStrip, [&](int64_t start, float* spare) {
      average(p.mean, start, by_mean, spare);
      average(p.var, start, by_var, spare);
    });
    stage(rows, kLanes, [&](int64_t lane, float*) {
      for (int64_t i = lane; i < std::min(rows, lane + kLanes); ++i) losses[first + i] = finish(i, kept);
    });
  }
};

}  // namespace

void gaussian_bfloat16(const Gaussian& p, Context& context) {
  const int64_t work = p.rows * p.width * 2 * (p.classes + kStep), workers = workers_for(work, context);
  // Threads take whole blocks if there are enough. If not, they share each block's stages.
  const int64_t count = ceil_div(p.rows, kRows);
  const bool shared = count < 2 * workers;
  std::vector<Block> blocks;
  for (int64_t i = 0; i < (shared ? 1 : workers); ++i) blocks.emplace_back(p, shared ? workers : 1, context);
  const double kept = kept_rows(p);
  float* losses = context.take<float>(p.rows);
  parallel(count, shared ? 0 : work, context, [&](int64_t index, int64_t worker) {
    Block& block = blocks[worker];
    block.first = index * kRows;
    block.rows = std::min(kRows, p.rows - block.first);
    block.run(shared ? work : 0, kept, losses);
  });
  *p.loss = std::accumulate(losses, losses + p.rows, 0.0) / kept;
}

}  // namespace langguide::cpu
