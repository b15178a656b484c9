// The alignment loss on the CPU, through the N x N matrices G and T. Large batches go to cpu_linear.cpp.
#include <numeric>

#include "cpu.h"

namespace langguide::cpu {
namespace {

// Finds each row's inverse length by measure(i), and then its size.
template <class Measure>
Directions directions(Left rows, int64_t count, int64_t width, bool cosine, Context& context, Measure measure) {
  float* inverse = context.take<float>(count);
  parallel_rows(count, count * width * kStep, context, [&](int64_t start, int64_t some) {
    for (int64_t i = start; i < start + some; ++i) inverse[i] = measure(i);
  });
  return {rows, count, width, inverse, sizes_of(inverse, count, cosine, context)};
}

void quadratic_alignment(const Alignment& p, const Directions& v, const Classes& classes, const Directions& text,
                         RowTerms* terms, Context& context) {
  const int64_t n = p.rows;
  const Rows w = cosines(v, context);
  cosines_to_weights(p, v.inverse, v.size, classes, text, w, terms, context);
  const int64_t panels = ceil_div(p.width, kPanel), work = n * n * p.width;
  const Rows scratch(std::min(panels, workers_for(work, context)), n * kPanel, context);
  parallel(panels, work, context, [&](int64_t index, int64_t worker) {
    const int64_t first = index * kPanel, count = std::min(kPanel, p.width - first);
    float* panel = scratch[worker];
    for (int64_t i = 0; i < n; ++i) copy_scaled(v.rows.at(i, first).data, v.inverse[i], count, panel + i * kPanel);
    multiply({n, n, count, {w.data, w.stride}, panel, p.gradient + first, p.width});
  });
  for (int64_t i = 0; i < n; ++i)
    if (v.inverse[i] == 0) std::fill_n(p.gradient + i * p.width, p.width, 0.f);
}

}  // namespace

// It computes the lower triangle and mirrors it. One factor is made of unit rows and the other is read where it lies,
// so no product leaves float32's range.
Rows cosines(const Directions& x, Context& context) {
  constexpr int64_t kChunk = 256;
  const int64_t n = x.count, padded = whole_vectors(n), panels = ceil_div(n, kPanel), work = n * n * x.width / 2;
  // A small matrix has too few panels to share out, so it is also summed in parts of the width.
  const int64_t parts = n > 4 * kPanel ? 1 : std::clamp<int64_t>(x.width / (3 * kPanel), 1, x.width < 1024 ? 2 : 4);
  const int64_t part_width = whole_vectors(ceil_div(x.width, parts));
  const Rows out(parts * padded, n, context);
  const Rows scratch(std::min(panels * parts, workers_for(work, context)), kChunk * kPanel, context);
  parallel(panels * parts, work, context, [&](int64_t index, int64_t worker) {
    const int64_t first = index / parts * kPanel, count = std::min(kPanel, n - first), part = index % parts;
    const int64_t start = part * part_width, end = std::min(x.width, start + part_width);
    for (int64_t k = start; k < end; k += kChunk) {
      const int64_t depth = std::min(kChunk, end - k);
      pack_columns(x.rows.at(first, k), x.inverse + first, count, depth, scratch[worker]);
      multiply({.rows = n - first,
                .depth = depth,
                .columns = whole_vectors(count),
                .left = x.rows.at(first, k),
                .panel = scratch[worker],
                .out = out[part * padded + first] + first,
                .out_stride = out.stride,
                .add = k > start,
                .lower = true});
    }
  });
  const int64_t bands = padded / kLanes;
  parallel(bands, n * n * parts * kStep, context, [&](int64_t index, int64_t) {
    const int64_t first = (bands - 1 - index) * kLanes;  // longest first
    for (int64_t i = first; i < first + kLanes; ++i) {
      const float inverse = i < n ? x.inverse[i] : 0;
      for (int64_t j = 0; j <= first; j += kLanes) {
        Vector sum = {};
        for (int64_t part = 0; part < parts && inverse != 0; ++part) sum += load(out[part * padded + i] + j);
        store(out[i] + j, inverse * sum);
      }
    }
    transpose(out[first], out.stride, kLanes, first, out[0] + first, out.stride);
  });
  return out;
}

Classes::Classes(const Batch& p) : of_row(p.rows), members(p.rows) {
  std::iota(members.begin(), members.end(), 0);
  std::stable_sort(members.begin(), members.end(), [&](int64_t i, int64_t j) { return p.labels[i] < p.labels[j]; });
  for (int64_t place = 0; place < p.rows; ++place) {
    const int64_t i = members[place];
    if (labels.empty() || labels.back() != p.labels[i]) {
      labels.push_back(p.labels[i]);
      starts.push_back(place);
    }
    of_row[i] = labels.size() - 1;
  }
  starts.push_back(p.rows);
}

float* sizes_of(const float* inverse, int64_t count, bool cosine, Context& context) {
  float least = INFINITY;
  for (int64_t i = 0; i < count; ++i)
    if (inverse[i] > 0) least = std::min(least, inverse[i]);
  float* size = context.take<float>(count);
  for (int64_t i = 0; i < count; ++i) size[i] = size_of(inverse[i], least, cosine);
  return size;
}

Directions class_text(const Alignment& p, const Classes& classes, Context& context) {
  const int64_t count = classes.labels.size(), width = p.text_width;
  const Rows text(count, width, context);
  return directions({text.data, text.stride}, count, width, p.cosine, context, [&](int64_t c) {
    const float* row = classes.labels[c] == kIgnore ? nullptr : p.text + classes.labels[c] * width;
    copy_scaled(row, row != nullptr, width, text[c]);
    return inverse_length_of(row, width);
  });
}

void cosines_to_weights(const Alignment& p, const float* inverses, const float* size, const Classes& classes,
                        const Directions& text, const Rows& w, RowTerms* terms, Context& context) {
  const int64_t n = p.rows, *of_row = classes.of_row.data();
  const double kept = kept_rows(p);
  const Rows by_class = cosines(text, context), t(text.count, n, context);
  float *a = context.take<float>(n), *b = context.take<float>(n), *text_size = context.take<float>(n);
  for (int64_t i = 0; i < n; ++i) text_size[i] = text.size[of_row[i]];

  parallel_rows(text.count, n * n * 4 * kStep, context, [&](int64_t start, int64_t count) {
    std::vector<float> g_row(n), t_row(n);
    for (int64_t c = start; c < start + count; ++c) {
      float* own = t[c];
      for (int64_t j = 0; j < n; ++j) own[j] = by_class[c][of_row[j]];
      for (int64_t j = 0; j < n; ++j) t_row[j] = own[j] * text_size[j];
      const double tt = dot<double>(t_row.data(), t_row.data(), n);
      for (int64_t member = classes.starts[c]; member < classes.starts[c + 1]; ++member) {
        const int64_t i = classes.members[member];
        for (int64_t j = 0; j < n; ++j) g_row[j] = w[i][j] * size[j];
        const float* g = g_row.data();
        terms[i] = row_terms({dot<double>(g, g, n), tt, dot<double>(g, t_row.data(), n)}, p.cosine, kept);
      }
    }
  });
  for (int64_t i = 0; i < n; ++i) a[i] = terms[i].a, b[i] = terms[i].b;

  parallel_rows(n, n * n * 2 * kStep, context, [&](int64_t start, int64_t count) {
    for (int64_t i = start; i < start + count; ++i) {
      const RowScales own{a[i], b[i], size[i], text_size[i]};
      const float *text_row = t[of_row[i]], inverse = inverses[i];
      float* __restrict row = w[i];
      for (int64_t j = 0; j < n; ++j)
        row[j] = inverse * pair_weight(own, {a[j], b[j], size[j], text_size[j]}, row[j], text_row[j]);
      row[i] -= inverse * terms[i].radial;
    }
  });
}

void alignment(const Alignment& p, Context& context) {
  const Classes classes(p);
  const Directions text = class_text(p, classes, context);
  const Directions v = directions({static_cast<const float*>(p.data), p.width}, p.rows, p.width, p.cosine, context,
                                  [&](int64_t i) { return inverse_length_of(input_row(p, i), p.width); });
  RowTerms* terms = context.take<RowTerms>(p.rows);
  (prefers_linear(p) ? linear_alignment : quadratic_alignment)(p, v, classes, text, terms, context);
  *p.loss = total_loss(terms, p.rows);
}

}  // namespace langguide::cpu
