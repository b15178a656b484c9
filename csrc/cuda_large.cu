// The losses at large shapes: cuBLAS does the products, and kernels with a warp to each row do all between them.
#include <algorithm>

#include "cuda_tools.h"

namespace langguide::gpu {
namespace {

// The online softmax holds this many classes' logits at a time: 64 MB at 4,096 rows.
constexpr int64_t kClasses = 4096;

template <class... Parameters, class... Arguments>
void launch_rows(void (*kernel)(Parameters...), int64_t rows, const Context& context, Arguments... arguments) {
  launch(kernel, ceil_div(rows, kWarps), context, arguments...);
}

__device__ int64_t warp_row() { return int64_t(blockIdx.x) * kWarps + warp_index(); }

Matrix dense(const float* data, int64_t rows, int64_t columns) { return {data, rows, columns, columns, 1}; }

float* product(Matrix a, Matrix b, Context& context) {
  float* out = context.take<float>(a.rows * b.columns);
  context.multiply(a, b, out, false);
  return out;
}

// What both losses keep for each row, and for the batch.
struct Totals {
  double* kept;
  double* losses;  // each row's share
  float* inverse;  // 1 / |row|, or zero for a row that gets no gradient
};

__global__ void count_kept(const Batch p, double* kept) {
  const double count = kept_rows(p);
  if (threadIdx.x == 0) *kept = count;
}

__global__ void sum_losses(const Batch p, const double* losses) {
  double sum = 0;
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads) sum += losses[row];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *p.loss = float(sum);
}

Totals start_totals(const Batch& p, Context& context) {
  const Totals totals{context.take<double>(1), context.take<double>(p.rows), context.take<float>(p.rows)};
  launch(count_kept, 1, context, p, totals.kept);
  return totals;
}

// Calls write(column, value, 1 / |row|) along a row of the input, which counts as zeros if it is ignored.
template <class Write>
__device__ void read_row(const Batch& p, int64_t row, const Totals& totals, Write write) {
  with_type(p.type, [&](auto zero) {
    const auto* x = input_row<decltype(zero)>(p, row);
    const float inverse = inverse_length_of(x, p.width);
    if (lane_index() == 0) totals.inverse[row] = inverse;
    for (int64_t d = lane_index(); d < p.width; d += kLanes) write(d, x ? float(x[d]) : 0.f, inverse);
  });
}

struct AlignmentJob : Alignment {
  Totals totals;
  float *h, *u;  // the unit rows of the features [rows, width], and of their text vectors [rows, text_width]
  float *text_inverse, *size, *text_size;
  RowTerms* terms;
};

__global__ void gather(const AlignmentJob p) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  read_row(p, row, p.totals, [&](int64_t d, float x, float inverse) { p.h[row * p.width + d] = inverse * x; });
  const float *text = text_row(p, row), inverse = inverse_length_of(text, p.text_width);
  if (lane_index() == 0) p.text_inverse[row] = inverse;
  for (int64_t d = lane_index(); d < p.text_width; d += kLanes)
    p.u[row * p.text_width + d] = text ? inverse * text[d] : 0;
}

// One block does the features, and one the text.
__global__ void find_sizes(const AlignmentJob p) {
  const float* inverse = blockIdx.x ? p.text_inverse : p.totals.inverse;
  float *size = blockIdx.x ? p.text_size : p.size, least = INFINITY;
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads)
    if (inverse[row] > 0) least = fminf(least, inverse[row]);
  least = block_least(least);
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads) size[row] = size_of(inverse[row], least, p.cosine);
}

__device__ RowTerms keep_terms(const AlignmentJob& p, int64_t row, RowSums sums) {
  const RowTerms terms = row_terms(sums, p.cosine, *p.totals.kept);
  if (lane_index() == 0) {
    p.terms[row] = terms;
    p.totals.losses[row] = terms.loss;
  }
  return terms;
}

__global__ void quadratic_terms(const AlignmentJob p, const float* g, const float* t) {
  const int64_t row = warp_row(), n = p.rows;
  if (row >= n) return;
  RowSums sums{};
  for (int64_t j = lane_index(); j < n; j += kLanes) {
    const double image = double(g[row * n + j]) * p.size[j], text = double(t[row * n + j]) * p.text_size[j];
    sums = {sums.gg + image * image, sums.tt + text * text, sums.gt + image * text};
  }
  keep_terms(p, row, {warp_sum(sums.gg), warp_sum(sums.tt), warp_sum(sums.gt)});
}

// Overwrites the features' cosines with the weights of the unit rows.
__global__ void quadratic_weights(const AlignmentJob p, float* g, const float* t) {
  const int64_t row = warp_row(), n = p.rows;
  if (row >= n) return;
  const auto scales = [&](int64_t i) { return RowScales{p.terms[i].a, p.terms[i].b, p.size[i], p.text_size[i]}; };
  const RowScales own = scales(row);
  for (int64_t j = lane_index(); j < n; j += kLanes)
    g[row * n + j] = pair_weight(own, scales(j), g[row * n + j], t[row * n + j]);
}

// V and W are H and U with each row at its size, so that G = H V' and T = U W'.
__global__ void apply_sizes(const AlignmentJob p, float* v, float* w) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  for (int64_t i = row * p.width + lane_index(); i < (row + 1) * p.width; i += kLanes) v[i] = p.size[row] * p.h[i];
  for (int64_t i = row * p.text_width + lane_index(); i < (row + 1) * p.text_width; i += kLanes)
    w[i] = p.text_size[row] * p.u[i];
}

// From G V (in the gradient's place), T V and T W, makes a G V - b T V, and overwrites the other two with a H and -b U.
// It also multiplies V and W by the features' sizes, as the other half of the gradient needs them.
__global__ void linear_terms(const AlignmentJob p, float* tv, float* tw, float* v, float* w) {
  const int64_t row = warp_row(), width = p.width, text_width = p.text_width;
  if (row >= p.rows) return;
  const float *h = p.h + row * width, *u = p.u + row * text_width, size = p.size[row];
  float* gv = p.gradient + row * width;
  tv += row * width;
  tw += row * text_width;
  const RowSums sums{warp_dot<double>(h, gv, width), warp_dot<double>(u, tw, text_width),
                     warp_dot<double>(h, tv, width)};
  const RowTerms terms = keep_terms(p, row, sums);
  __syncwarp();  // other lanes have read what this one overwrites
  for (int64_t d = lane_index(); d < width; d += kLanes) {
    gv[d] = terms.a * gv[d] - terms.b * tv[d];
    tv[d] = terms.a * h[d];
    v[row * width + d] *= size;
  }
  for (int64_t d = lane_index(); d < text_width; d += kLanes) {
    tw[d] = -terms.b * u[d];
    w[row * text_width + d] *= size;
  }
}

// Turns the gradient by the unit rows into the gradient by the features.
__global__ void finish_alignment(const AlignmentJob p) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  const float inverse = p.totals.inverse[row], radial = p.terms[row].radial;
  for (int64_t i = row * p.width + lane_index(); i < (row + 1) * p.width; i += kLanes)
    p.gradient[i] = inverse == 0 ? 0 : inverse * (p.gradient[i] - radial * p.h[i]);
}

struct Softmax {
  float most, total;
};

struct GaussianJob : Gaussian {
  Totals totals;
  float *z, *squares, *means, *vars;  // z, z^2 / 2, and the weighted sums of the tables: all [rows, width]
  Softmax* softmax;
};

__global__ void expand(const GaussianJob p) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  read_row(p, row, p.totals, [&](int64_t d, float x, float inverse) {
    const float z = p.tau * (inverse * x);
    p.z[row * p.width + d] = z;
    p.squares[row * p.width + d] = z * z / 2;
  });
}

// Turns one chunk's logits into weights, and brings the sums of earlier chunks to the same scale.
__global__ void absorb(const GaussianJob p, float* logits, int64_t count, bool first) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  logits += row * count;
  const Softmax before = first ? Softmax{-INFINITY, 0} : p.softmax[row];
  float most = before.most, total = 0;
  for (int64_t k = lane_index(); k < count; k += kLanes) most = fmaxf(most, logits[k]);
  most = warp_max(most);
  for (int64_t k = lane_index(); k < count; k += kLanes) total += logits[k] = expf(logits[k] - most);
  const float shrink = expf(before.most - most);
  total = before.total * shrink + warp_sum(total);
  if (lane_index() == 0) p.softmax[row] = {most, total};
  if (first || shrink == 1) return;
  for (int64_t i = row * p.width + lane_index(); i < (row + 1) * p.width; i += kLanes) {
    p.means[i] *= shrink;
    p.vars[i] *= shrink;
  }
}

__global__ void finish_gaussian(const GaussianJob p) {
  const int64_t row = warp_row(), width = p.width, label = label_of(p, row);
  if (row >= p.rows) return;
  const float *z = p.z + row * width, *mean = p.means + row * width, *var = p.vars + row * width;
  const float* target = p.mean + (label < 0 ? 0 : label) * width;  // z is zero where there is no label
  const Softmax softmax = p.softmax[row];
  const auto by_z = [&](int64_t d) { return (mean[d] + z[d] * var[d]) / softmax.total - target[d]; };
  float radial = 0;
  for (int64_t d = lane_index(); d < width; d += kLanes) radial += z[d] * by_z(d);
  radial = warp_sum(radial) / (p.tau * p.tau);
  const double kept = *p.totals.kept;
  const float factor = float(p.tau * p.totals.inverse[row] / kept);
  for (int64_t d = lane_index(); d < width; d += kLanes)
    p.gradient[row * width + d] = factor * (by_z(d) - radial * z[d]);
  const float loss = softmax.most - warp_dot<float>(z, target, width) + logf(softmax.total);
  if (lane_index() == 0) p.totals.losses[row] = (label < 0 ? 0 : loss) / kept;
}

}  // namespace

void large_alignment(const Alignment& p, Context& context) {
  const int64_t n = p.rows, width = p.width, text_width = p.text_width;
  const auto floats = [&](int64_t count) { return context.take<float>(count); };
  const AlignmentJob job{p,         start_totals(p, context), floats(n * width), floats(n * text_width),
                         floats(n), floats(n),                floats(n),         context.take<RowTerms>(n)};
  const Matrix h = dense(job.h, n, width), u = dense(job.u, n, text_width);
  launch_rows(gather, n, context, job);
  launch(find_sizes, 2, context, job);
  if (prefers_linear(p)) {
    // out = a (b' c), or +=: the bracket is small, where a b' would be N x N.
    const auto regrouped = [&](Matrix a, Matrix b, Matrix c, float* out, bool add) {
      context.multiply(a, dense(product(b.t(), c, context), b.columns, c.columns), out, add);
    };
    float *sized = floats(n * width), *sized_text = floats(n * text_width);
    float *tv = floats(n * width), *tw = floats(n * text_width);
    const Matrix v = dense(sized, n, width), w = dense(sized_text, n, text_width);
    launch_rows(apply_sizes, n, context, job, sized, sized_text);
    regrouped(h, v, v, p.gradient, false);
    regrouped(u, w, v, tv, false);
    regrouped(u, w, w, tw, false);
    launch_rows(linear_terms, n, context, job, tv, tw, sized, sized_text);
    regrouped(v, dense(tv, n, width), h, p.gradient, true);
    regrouped(w, dense(tw, n, text_width), h, p.gradient, true);
  } else {
    float *g = product(h, h.t(), context), *t = product(u, u.t(), context);
    launch_rows(quadratic_terms, n, context, job, g, t);
    launch_rows(quadratic_weights, n, context, job, g, t);
    context.multiply(dense(g, n, n), h, p.gradient, false);
  }
  launch_rows(finish_alignment, n, context, job);
  launch(sum_losses, 1, context, Batch(p), job.totals.losses);
}

void large_gaussian(const Gaussian& p, Context& context) {
  const int64_t n = p.rows, width = p.width;
  const auto rows = [&] { return context.take<float>(n * width); };
  const GaussianJob job{p, start_totals(p, context), rows(), rows(), rows(), rows(), context.take<Softmax>(n)};
  float* logits = context.take<float>(n * std::min(kClasses, p.classes));
  launch_rows(expand, n, context, job);
  for (int64_t first = 0; first < p.classes; first += kClasses) {
    const int64_t count = std::min(kClasses, p.classes - first);
    const Matrix mean = dense(p.mean + first * width, count, width), var = dense(p.var + first * width, count, width);
    context.multiply(dense(job.z, n, width), mean.t(), logits, false);
    context.multiply(dense(job.squares, n, width), var.t(), logits, true);
    launch_rows(absorb, n, context, job, logits, count, first == 0);
    context.multiply(dense(logits, n, count), mean, job.means, first > 0);
    context.multiply(dense(logits, n, count), var, job.vars, first > 0);
  }
  launch_rows(finish_gaussian, n, context, job);
  launch(sum_losses, 1, context, Batch(p), job.totals.losses);
}

}  // namespace langguide::gpu
