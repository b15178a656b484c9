// The Gaussian text loss on the CPU. Blocks of rows pass over the classes once, with an online softmax.
//
// A block is held transposed, as a panel with a lane for each row. That makes `mean` and `var` the left factors of
// both products, so they are read where they lie. Threads share out strips of their columns, each reading only its own.
// A batch of very few rows would leave most lanes idle, so its vectors run along the columns instead.
#include <numeric>

#include "cpu.h"

namespace langguide::cpu {
namespace {

constexpr int64_t kClasses = 96;  // the most in a chunk, whose strips stay in the cache from one product to the next
constexpr int64_t kStrip = 256;   // the most columns in a strip
constexpr int64_t kFewRows = kLanes / 4;

// Up to kPanel rows of the batch, and their scratch memory.
struct Block {
  const Gaussian& p;
  const int64_t strips, strip_width;
  int64_t first = 0, rows = 0;
  float *z, *squares, *sums;  // panels of z = tau x / |x|, of z^2 / 2, and of the weighted sum of mean + z var
  float* logits;              // a panel for each strip's share; the first then becomes the softmax's weights
  float inverse[kPanel], most[kPanel], total[kPanel], shrink[kPanel];

  static int64_t floats(int64_t width) { return (3 * width + ceil_div(width, kStrip) * kClasses) * kPanel; }

  Block(const Gaussian& p, float* scratch)
      : p(p),
        strips(ceil_div(p.width, kStrip)),
        strip_width(whole_vectors(ceil_div(p.width, strips))),
        z(scratch),
        squares(z + p.width * kPanel),
        sums(squares + p.width * kPanel),
        logits(sums + p.width * kPanel) {}

  void expand(int64_t strip) {
    const int64_t start = strip * strip_width, width = std::min(strip_width, p.width - start);
    const Left x = Left{static_cast<const float*>(p.data), p.width}.at(first, start);
    pack_columns(x, inverse, rows, width, z + start * kPanel);
    const float tau = p.tau;
    each_vector(start, width, [z = z, squares = squares, tau](int64_t at, int64_t) {
      const Vector scaled = tau * load(z + at);
      store(z + at, scaled);
      store(squares + at, scaled * scaled / 2);
    });
  }

  // The strip's share of the logits of `count` classes, from class k on.
  void score(int64_t strip, int64_t k, int64_t count) {
    const int64_t start = strip * strip_width, width = std::min(strip_width, p.width - start);
    float* out = logits + strip * kClasses * kPanel;
    const int64_t at = k * p.width + start, lanes = whole_vectors(rows);
    multiply({count, width, lanes, {p.mean + at, p.width}, z + start * kPanel, out});
    multiply({count, width, lanes, {p.var + at, p.width}, squares + start * kPanel, out, kPanel, true});
  }

  // Turns one vector of rows' logits into weights, and finds the factor that brings earlier sums to the same scale.
  void absorb(int64_t lane, int64_t shares, int64_t count, bool fresh) {
    float* own = logits + lane;
    const Vector before = fresh ? Vector{} - INFINITY : load(most + lane);
    Vector highest = before, sum = {};
    for (int64_t k = 0; k < count; ++k) {
      Vector logit = load(own + k * kPanel);
      for (int64_t share = 1; share < shares; ++share) logit += load(own + (share * kClasses + k) * kPanel);
      store(own + k * kPanel, logit);
      highest = logit > highest ? logit : highest;
    }
    for (int64_t k = 0; k < count; ++k) {
      const Vector weight = exp_of(load(own + k * kPanel) - highest);
      store(own + k * kPanel, weight);
      sum += weight;
    }
    const Vector factor = exp_of(before - highest);
    store(most + lane, highest);
    store(shrink + lane, factor);
    store(total + lane, fresh ? sum : load(total + lane) * factor + sum);
  }

  // Adds those classes to the strip's sums. After the last class, the sums move to the gradient's rows.
  void average(int64_t strip, int64_t k, int64_t count) {
    constexpr int64_t kBand = 48;  // whole tiles and whole cache lines
    alignas(64) float mean[kBand * kPanel], var[kBand * kPanel];
    const int64_t end = std::min((strip + 1) * strip_width, p.width), lanes = whole_vectors(rows);
    for (int64_t start = strip * strip_width; start < end; start += kBand) {
      const int64_t width = std::min(kBand, end - start), at = k * p.width + start;
      multiply({width, count, lanes, {p.mean + at, 1, p.width}, logits, mean});
      multiply({width, count, lanes, {p.var + at, 1, p.width}, logits, var});
      const float *own_z = z + start * kPanel, *earlier = sums + start * kPanel;
      const bool last = k + count == p.classes;
      float* out = last ? mean : sums + start * kPanel;
      each_vector(0, width, [&](int64_t i, int64_t lane) {
        const Vector sum = load(mean + i) + load(own_z + i) * load(var + i);
        store(out + i, k == 0 ? sum : sum + load(earlier + i) * load(shrink + lane));
      });
      if (last) transpose(mean, kPanel, width, rows, p.gradient + first * p.width + start, p.width);
    }
  }

  // The same three steps for few rows, with `z` and `squares` as plain matrices [rows, width].
  void expand_row(int64_t i) {
    const float* x = static_cast<const float*>(p.data);
    for (int64_t at = i * p.width; at < (i + 1) * p.width; ++at) {
      z[at] = inverse[i] == 0 ? 0 : p.tau * (inverse[i] * x[at]);
      squares[at] = z[at] * z[at] / 2;
      p.gradient[at] = 0;
    }
  }

  void score_class(int64_t k, float* out) {
    const int64_t width = p.width;
    const float *mean = p.mean + k * width, *var = p.var + k * width;
    store(out, Vector{});
    for (int64_t i = 0; i < rows; ++i)
      out[i] = dot<float>(z + i * width, mean, width) + dot<float>(squares + i * width, var, width);
  }

  void average_rows(int64_t strip, int64_t k, int64_t count) {
    const int64_t start = strip * strip_width, width = std::min(strip_width, p.width - start);
    for (int64_t i = 0; i < rows; ++i) {
      const float* own_z = z + i * p.width + start;
      float sum[kStrip] = {}, *out = p.gradient + i * p.width + start;
      for (int64_t c = 0; c < count; ++c) {
        const int64_t at = (k + c) * p.width + start;
        const float *mean = p.mean + at, *var = p.var + at, weight = logits[c * kPanel + i];
        for (int64_t d = 0; d < width; ++d) sum[d] += weight * (mean[d] + own_z[d] * var[d]);
      }
      for (int64_t d = 0; d < width; ++d) out[d] = out[d] * shrink[i] + sum[d];
    }
  }

  // Turns the row's weighted sum into its gradient, and returns its loss.
  float finish(int64_t i, float kept) const {
    const int64_t width = p.width;
    const float* x = input_row(p, first + i);
    float* out = p.gradient + (first + i) * width;
    if (!x) {
      std::fill_n(out, width, 0.f);
      return 0;
    }
    const auto [target, mass] = target_of(p, first + i, p.labels[first + i]);
    const float share = mass / total[i], unit = inverse[i];
    for (int64_t d = 0; d < width; ++d) out[d] = out[d] * share - target[d];
    const float radial = dot<float>(x, out, width) * unit, scale = p.tau / kept * unit;
    for (int64_t d = 0; d < width; ++d) out[d] = scale * (out[d] - radial * (unit * x[d]));
    return mass * most[i] - p.tau * (unit * dot<float>(x, target, width)) + mass * logf(total[i]);
  }

  // Calls body(offset, lane) for the vectors in use of `count` rows of a panel.
  template <class Body>
  void each_vector(int64_t start, int64_t count, Body body) const {
    const int64_t lanes = rows;
    for (int64_t d = start; d < start + count; ++d)
      for (int64_t lane = 0; lane < lanes; lane += kLanes) body(d * kPanel + lane, lane);
  }

  // `work` is what its stages may share out between threads: zero keeps them on this one.
  void run(int64_t work, float kept, float* losses, Context& context) {
    const auto stage = [&](int64_t count, auto task) {
      const int64_t workers = std::min(count, workers_for(work, context));  // each keeps its strips, and their cache
      parallel(workers, work, context, [&](int64_t worker, int64_t) {
        for (int64_t i = count * worker / workers; i < count * (worker + 1) / workers; ++i) task(i);
      });
    };
    stage(rows, [&](int64_t i) { inverse[i] = inverse_length_of(input_row(p, first + i), p.width); });
    const bool few = p.rows <= kFewRows;
    if (few) stage(rows, [&](int64_t i) { expand_row(i); });
    const int64_t chunk = ceil_div(p.classes, ceil_div(p.classes, kClasses));
    for (int64_t k = 0; k < p.classes; k += chunk) {
      const int64_t count = std::min(chunk, p.classes - k);
      if (few) {
        stage(count, [&](int64_t c) { score_class(k + c, logits + c * kPanel); });
        absorb(0, 1, count, k == 0);
        stage(strips, [&](int64_t strip) { average_rows(strip, k, count); });
        continue;
      }
      stage(strips, [&](int64_t strip) {
        if (k == 0) expand(strip);
        score(strip, k, count);
      });
      stage(ceil_div(rows, kLanes), [&](int64_t vector) { absorb(vector * kLanes, strips, count, k == 0); });
      stage(strips, [&](int64_t strip) { average(strip, k, count); });
    }
    stage(rows, [&](int64_t i) { losses[first + i] = finish(i, kept); });
  }
};

}  // namespace

void gaussian(const Gaussian& p, Context& context) {
  const int64_t work = p.rows * p.width * 4 * (p.classes + kStep), workers = workers_for(work, context);
  // Threads take whole blocks if there are enough, and share a block's strips if there are enough of those.
  // Failing both, the blocks get shorter.
  const bool by_strip = ceil_div(p.rows, kPanel) < workers && workers <= ceil_div(p.width, kStrip);
  const int64_t height = by_strip ? kPanel : std::min(kPanel, whole_vectors(ceil_div(p.rows, workers)));
  const int64_t blocks = ceil_div(p.rows, height);
  const Rows scratch(by_strip ? 1 : std::min(blocks, workers), Block::floats(p.width), context);
  const double kept = kept_rows(p);
  float* losses = context.take<float>(p.rows);
  parallel(blocks, by_strip ? 0 : work, context, [&](int64_t index, int64_t worker) {
    Block block(p, scratch[worker]);
    block.first = index * height;
    block.rows = std::min(height, p.rows - block.first);
    block.run(by_strip ? work : 0, kept, losses, context);
  });
  *p.loss = std::accumulate(losses, losses + p.rows, 0.0) / kept;
}

}  // namespace langguide::cpu
