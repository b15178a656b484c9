// The losses at any shape: cuBLAS does the products, and kernels with a warp to each row do all between them.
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

// 1 / |row|, by a whole warp.
template <class T>
__device__ float measure_row(const T* row, int64_t width) {
  return row ? inverse_length_of(row, width, warp_dot<float>(row, row, width)) : 0;
}

// Calls write(column, value, 1 / |row|) along a row of the input, which counts as zeros if it is ignored.
template <class Write>
__device__ void read_row(const Batch& p, int64_t row, const Totals& totals, Write write) {
  with_type(p.type, [&](auto zero) {
    const auto* x = input_row<decltype(zero)>(p, row);
    const float inverse = measure_row(x, p.width);
    if (lane_index() == 0) totals.inverse[row] = inverse;
    for (int64_t d = lane_index(); d < p.width; d += kLanes) write(d, x ? float(x[d]) : 0.f, inverse);
  });
}

// The text side works on classes: the text's rows, or a class for each row of the batch if those are fewer.
// Classes of zeros follow them, to make a multiple of four for cuBLAS. Ignored rows belong to the last.
struct AlignmentJob : Alignment {
  Totals totals;
  int64_t count;  // of classes
  int* class_of;  // [rows]
  float *h, *u;   // the unit rows of the features [rows, width], and of the classes' text [count, text_width]
  float* text_inverse;      // [count]
  float *size, *text_size;  // [rows]
  RowTerms* terms;
};

__global__ void gather_features(const AlignmentJob p) {
  const int64_t row = warp_row(), label = label_of(p, row);
  if (row >= p.rows) return;
  read_row(p, row, p.totals, [&](int64_t d, float x, float inverse) { p.h[row * p.width + d] = inverse * x; });
  if (lane_index() == 0) p.class_of[row] = int(label < 0 ? p.count - 1 : p.rows < p.classes ? row : label);
}

__global__ void gather_text(const AlignmentJob p) {
  const int64_t c = warp_row(), label = p.rows < p.classes ? label_of(p, c) : c < p.classes ? c : -1;
  if (c >= p.count) return;
  const float* text = label < 0 ? nullptr : p.text + label * p.text_width;
  const float inverse = measure_row(text, p.text_width);
  if (lane_index() == 0) p.text_inverse[c] = inverse;
  for (int64_t d = lane_index(); d < p.text_width; d += kLanes)
    p.u[c * p.text_width + d] = text ? inverse * text[d] : 0;
}

// One block does the features, and one the text.
__global__ void find_sizes(const AlignmentJob p) {
  const auto inverse = [&](int64_t i) { return blockIdx.x ? p.text_inverse[p.class_of[i]] : p.totals.inverse[i]; };
  float *size = blockIdx.x ? p.text_size : p.size, least = INFINITY;
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads) {
    const float own = inverse(row);
    least = own > 0 ? fminf(least, own) : least;
  }
  least = block_least(least);
  for (int64_t row = threadIdx.x; row < p.rows; row += kThreads) size[row] = size_of(inverse(row), least, p.cosine);
}

__device__ RowTerms keep_terms(const AlignmentJob& p, int64_t row, RowSums<double> sums) {
  const RowTerms terms = row_terms(sums, p.cosine, *p.totals.kept);
  if (lane_index() == 0) {
    p.terms[row] = terms;
    p.totals.losses[row] = terms.loss;
  }
  return terms;
}

// Turns the gradient by the unit rows into the gradient by the features. The linear form leaves it the term
// -[rs] U (U'[b]H) to add, with a row of `mixed` for each class.
__global__ void finish_alignment(const AlignmentJob p, const float* mixed) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  const float inverse = p.totals.inverse[row], radial = p.terms[row].radial, size = p.size[row];
  const float *h = p.h + row * p.width, text_size = p.text_size[row];
  const int64_t own = p.class_of[row] * p.width;
  float* out = p.gradient + row * p.width;
  for (int64_t d = lane_index(); d < p.width; d += kLanes) {
    const float by_text = mixed ? size * (text_size * mixed[own + d]) : 0;
    out[d] = inverse == 0 ? 0 : inverse * (out[d] - by_text - radial * h[d]);
  }
}

// `g` holds the cosines between the rows, and `t` those between the classes.
__global__ void quadratic_terms(const AlignmentJob p, const float* g, const float* t) {
  const int64_t row = warp_row(), n = p.rows;
  if (row >= n) return;
  t += p.class_of[row] * p.count;
  RowSums<double> sums{};
  for (int64_t j = lane_index(); j < n; j += kLanes) {
    const double image = g[row * n + j] * p.size[j], text = t[p.class_of[j]] * p.text_size[j];
    sums = {sums.gg + image * image, sums.tt + text * text, sums.gt + image * text};
  }
  keep_terms(p, row, {warp_sum(sums.gg), warp_sum(sums.tt), warp_sum(sums.gt)});
}

// Overwrites the features' cosines with the weights of the unit rows.
__global__ void quadratic_weights(const AlignmentJob p, float* g, const float* t) {
  const int64_t row = warp_row(), n = p.rows;
  if (row >= n) return;
  t += p.class_of[row] * p.count;
  const auto scales = [&](int64_t i) { return RowScales{p.terms[i].a, p.terms[i].b, p.size[i], p.text_size[i]}; };
  const RowScales own = scales(row);
  for (int64_t j = lane_index(); j < n; j += kLanes)
    g[row * n + j] = pair_weight(own, scales(j), g[row * n + j], t[p.class_of[j]]);
}

void quadratic_alignment(const AlignmentJob& p, Context& context) {
  const Matrix h = dense(p.h, p.rows, p.width), u = dense(p.u, p.count, p.text_width);
  float *g = product(h, h.t(), context), *t = product(u, u.t(), context);
  launch_rows(quadratic_terms, p.rows, context, p, g, t);
  launch_rows(quadratic_weights, p.rows, context, p, g, t);
  context.multiply(dense(g, p.rows, p.rows), h, p.gradient, false);
  launch_rows(finish_alignment, p.rows, context, p, nullptr);
}

struct LinearJob : AlignmentJob {
  int64_t* members;  // [rows]: class c has the rows members[starts[c]] to members[starts[c + 1] - 1]
  int64_t* starts;   // [count + 1]
  float* v;          // H with each row at its size, so that G = H V'
  float* weights;    // [rows], for the next sum over each class
  double* tt;        // [count]
};

// How many of the sorted keys lie below `key`.
__device__ int64_t count_below(const int* sorted, int64_t count, int64_t key) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (sorted[middle] < key) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Finds each class's members, and writes its row of [s^2]U, summed over them. The text of a class with none may hold
// anything, so it is cleared.
__global__ void list_classes(const LinearJob p, const int* sorted, float* weighted) {
  const int64_t c = warp_row();
  if (c >= p.count) return;
  const int64_t start = count_below(sorted, p.rows, c), end = count_below(sorted, p.rows, c + 1);
  if (lane_index() == 0 && c == 0) p.starts[0] = 0;
  if (lane_index() == 0) p.starts[c + 1] = end;
  const float size = start < end ? p.text_size[p.members[start]] : 0, weight = (end - start) * size * size;
  for (int64_t i = c * p.text_width + lane_index(); i < (c + 1) * p.text_width; i += kLanes) {
    if (start == end) p.u[i] = 0;
    weighted[i] = weight * p.u[i];
  }
}

// From U (U'[s^2]U), the sum of squares along each class's row of T.
__global__ void text_squares(const LinearJob p, const float* mixed) {
  const int64_t c = warp_row();
  if (c >= p.count) return;
  const double tt = warp_dot<double>(p.u + c * p.text_width, mixed + c * p.text_width, p.text_width);
  if (lane_index() == 0) p.tt[c] = tt;
}

__global__ void apply_sizes(const LinearJob p) {
  const int64_t row = warp_row();
  if (row >= p.rows) return;
  const float size = p.size[row];
  for (int64_t i = row * p.width + lane_index(); i < (row + 1) * p.width; i += kLanes) p.v[i] = size * p.h[i];
  if (lane_index() == 0) p.weights[row] = size * p.text_size[row];
}

// Each class's weighted sum of unit rows. A block makes kLanes columns of one, and its warps share out the members.
__global__ void sum_classes(const LinearJob p, float* sums) {
  __shared__ float parts[kWarps][kLanes];
  const int64_t strips = ceil_div(p.width, kLanes), c = blockIdx.x / strips;
  const int64_t d = blockIdx.x % strips * kLanes + lane_index(), end = d < p.width ? p.starts[c + 1] : 0;
  float sum = 0;
#pragma unroll 8
  for (int64_t member = p.starts[c] + warp_index(); member < end; member += kWarps) {
    const int64_t row = p.members[member];
    sum += p.weights[row] * p.h[row * p.width + d];
  }
  parts[warp_index()][lane_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || d >= p.width) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += parts[warp][lane_index()];
  sums[c * p.width + d] = sum;
}

// From G V, in the gradient's place, and each class's row of T V, makes the half of the gradient that has the row's own
// a and b. For the other half it leaves [a]H in `weighted`, [r^2]H in V, and b in the weights.
__global__ void linear_terms(const LinearJob p, const float* tv, float* weighted) {
  const int64_t row = warp_row(), width = p.width;
  if (row >= p.rows) return;
  const int64_t c = p.class_of[row];
  const float *h = p.h + row * width, size = p.size[row];
  float* gv = p.gradient + row * width;
  tv += c * width;
  const RowTerms terms = keep_terms(p, row, {warp_dot<double>(h, gv, width), p.tt[c], warp_dot<double>(h, tv, width)});
  const float halves = p.cosine ? 2 : 1;  // its rows all have the same a and b, so the other half is this one again
  for (int64_t d = lane_index(); d < width; d += kLanes) {
    gv[d] = halves * (terms.a * gv[d] - terms.b * tv[d]);
    weighted[row * width + d] = terms.a * h[d];
    p.v[row * width + d] *= size;
  }
  if (lane_index() == 0) p.weights[row] = terms.b;
}

void linear_alignment(const AlignmentJob& job, Context& context) {
  const int64_t n = job.rows, width = job.width, count = job.count, text_width = job.text_width;
  const auto floats = [&](int64_t size) { return context.take<float>(size); };
  const LinearJob p{job,       context.take<int64_t>(n),   context.take<int64_t>(count + 1), floats(n * width),
                    floats(n), context.take<double>(count)};
  const Matrix h = dense(p.h, n, width), u = dense(p.u, count, text_width), v = dense(p.v, n, width);
  int* sorted = context.take<int>(n);
  float *weighted_text = floats(count * text_width), *sums = floats(count * width), *weighted = floats(n * width);
  context.sort(p.class_of, n, sorted, p.members);
  launch_rows(list_classes, count, context, p, sorted, weighted_text);

  // U U' x: by the cosines between the classes if they are few, and else as U (U' x).
  const float* cosines = count <= text_width ? product(u, u.t(), context) : nullptr;
  const auto mix = [&](Matrix x) {
    if (cosines) return product(dense(cosines, count, count), x, context);
    return product(u, dense(product(u.t(), x, context), text_width, x.columns), context);
  };
  const auto mix_class_sums = [&] {
    launch(sum_classes, count * ceil_div(width, kLanes), context, p, sums);
    return mix(dense(sums, count, width));
  };
  const auto moments = [&](Matrix a, Matrix b) { return dense(product(a.t(), b, context), width, width); };

  launch_rows(text_squares, count, context, p, mix(dense(weighted_text, count, text_width)));
  launch_rows(apply_sizes, n, context, p);
  context.multiply(h, moments(v, v), p.gradient, false);
  launch_rows(linear_terms, n, context, p, mix_class_sums(), weighted);
  if (!p.cosine) context.multiply(v, moments(dense(weighted, n, width), h), p.gradient, true);
  launch_rows(finish_alignment, n, context, job, p.cosine ? nullptr : mix_class_sums());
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
  const Target target = target_of(p, row, label < 0 ? 0 : label);  // z is zero where there is no label
  const Softmax softmax = p.softmax[row];
  const float share = target.mass / softmax.total;
  const auto by_z = [&](int64_t d) { return (mean[d] + z[d] * var[d]) * share - target.mean[d]; };
  float radial = 0;
  for (int64_t d = lane_index(); d < width; d += kLanes) radial += z[d] * by_z(d);
  radial = warp_sum(radial) / (p.tau * p.tau);
  const double kept = *p.totals.kept;
  const float factor = float(p.tau * p.totals.inverse[row] / kept);
  for (int64_t d = lane_index(); d < width; d += kLanes)
    p.gradient[row * width + d] = factor * (by_z(d) - radial * z[d]);
  const float loss = target.mass * softmax.most - warp_dot<float>(z, target.mean, width) +
                     target.mass * logf(softmax.total);
  if (lane_index() == 0) p.totals.losses[row] = (label < 0 ? 0 : loss) / kept;
}

}  // namespace

void large_alignment(const Alignment& p, Context& context) {
  const int64_t n = p.rows, count = 4 * ceil_div(std::min(n, p.classes) + 1, 4);
  const auto floats = [&](int64_t size) { return context.take<float>(size); };
  const AlignmentJob job{p,
                         start_totals(p, context),
                         count,
                         context.take<int>(n),
                         floats(n * p.width),
                         floats(count * p.text_width),
                         floats(count),
                         floats(n),
                         floats(n),
                         context.take<RowTerms>(n)};
  launch_rows(gather_features, n, context, job);
  launch_rows(gather_text, count, context, job);
  launch(find_sizes, 2, context, job);
  (prefers_linear(p) ? linear_alignment : quadratic_alignment)(job, context);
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
