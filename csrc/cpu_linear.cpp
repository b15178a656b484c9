// The alignment loss on the CPU in time linear in N: the sums and the gradient of cpu_alignment.cpp, with the products
// regrouped so that none is N x N. H and U are the unit rows of the features and of the classes' text.
#include <optional>

#include "cpu.h"

namespace langguide::cpu {
namespace {

// Row k of `to` becomes factor * from.
void set_row(const Panels& to, int64_t k, const float* from, float factor) {
  for (int64_t panel = 0; panel < to.count(); ++panel)
    copy_scaled(from + panel * kPanel, factor, to.width(panel), to[panel] + k * kPanel);
}

// out[rows, b.columns] = a b.
void multiply_rows(int64_t rows, Left a, const Panels& b, float* out, int64_t stride) {
  for (int64_t panel = 0; panel < b.count(); ++panel)
    multiply({.rows = rows,
              .depth = b.rows,
              .columns = b.width(panel),
              .left = a,
              .panel = b[panel],
              .out = out + panel * kPanel,
              .out_stride = stride,
              .next = b[(panel + 1) % b.count()]});
}

// Calls use(i, row) with each row of x b, while it is in the cache.
template <class Use>
void each_row_of_product(const Directions& x, const Panels& b, Context& context, Use use) {
  constexpr int64_t kBlock = 16 * kTileRows;
  const int64_t blocks = ceil_div(x.count, kBlock), work = x.count * b.rows * b.columns;
  const Rows scratch(std::min(blocks, workers_for(work, context)) * kBlock, b.columns, context);
  parallel(blocks, work, context, [&](int64_t index, int64_t worker) {
    const int64_t first = index * kBlock, rows = std::min(kBlock, x.count - first);
    multiply_rows(rows, x.rows.at(first), b, scratch[worker * kBlock], scratch.stride);
    for (int64_t i = 0; i < rows; ++i) use(first + i, scratch[worker * kBlock + i]);
  });
}

// H' diag(weight) H. It takes the rows a cached chunk at a time, computes the lower triangle and mirrors it.
template <class Weight>
Panels second_moments(const Directions& x, Context& context, Weight weight) {
  constexpr int64_t kChunk = 256;
  const int64_t width = x.width;
  const Panels out(width, width, context), chunk(kChunk, width, context);
  const Rows weighted(std::min(out.count(), context.threads), kChunk * kPanel, context);
  for (int64_t start = 0; start < x.count; start += kChunk) {
    const int64_t depth = std::min(kChunk, x.count - start);
    parallel_rows(depth, depth * width * kStep, context, [&](int64_t first, int64_t count) {
      for (int64_t k = first; k < first + count; ++k)
        set_row(chunk, k, x.rows.at(start + k).data, x.inverse[start + k]);
    });
    parallel(out.count(), depth * width * width / 2, context, [&](int64_t panel, int64_t worker) {
      const int64_t columns = whole_vectors(out.width(panel));
      float* right = weighted[worker];
      for (int64_t k = 0; k < depth; ++k)
        copy_scaled(chunk[panel] + k * kPanel, weight(start + k), columns, right + k * kPanel);
      for (int64_t band = panel; band < out.count(); ++band)
        multiply({.rows = out.width(band),
                  .depth = depth,
                  .columns = columns,
                  .left = {chunk[band], 1, kPanel},
                  .panel = right,
                  .out = out[panel] + band * kPanel * kPanel,
                  .add = start > 0,
                  .lower = band == panel,
                  .next = chunk[std::min(band + 1, out.count() - 1)]});
    });
  }
  parallel(out.count(), width * width * kStep, context, [&](int64_t panel, int64_t) {
    const int64_t count = out.width(panel), first = panel * kPanel;
    float *own = out[panel], *diagonal = own + first * kPanel;
    for (int64_t r = 0; r < first + count; ++r)  // no product has written the padding above the diagonal
      std::fill(own + r * kPanel + count, own + r * kPanel + whole_vectors(count), 0.f);
    for (int64_t band = 0; band < panel; ++band)
      transpose(out[band] + first * kPanel, kPanel, count, kPanel, own + band * kPanel * kPanel, kPanel);
    for (int64_t r = 0; r < count; ++r)
      for (int64_t c = 0; c < r; ++c) diagonal[c * kPanel + r] = diagonal[r * kPanel + c];
  });
  return out;
}

// Each class's sum of weight(i) H[i].
template <class Weight>
Panels class_sums(const Directions& v, const Classes& classes, Context& context, Weight weight) {
  const int64_t width = v.width, class_count = classes.labels.size();
  const Panels sums(class_count, width, context);
  parallel_rows(class_count, v.count * width * kStep, context, [&](int64_t start, int64_t count) {
    std::vector<double> sum(width);
    std::vector<float> rounded(width);
    for (int64_t c = start; c < start + count; ++c) {
      std::fill(sum.begin(), sum.end(), 0);
      for (int64_t member = classes.starts[c]; member < classes.starts[c + 1]; ++member) {
        const int64_t i = classes.members[member];
        if (v.inverse[i] == 0) continue;
        const double factor = double(weight(i)) * v.inverse[i];
        const float* row = v.rows.at(i).data;
        for (int64_t d = 0; d < width; ++d) sum[d] += factor * row[d];
      }
      std::copy(sum.begin(), sum.end(), rounded.begin());
      set_row(sums, c, rounded.data(), 1);
    }
  });
  return sums;
}

// Products with U U', the cosines between the classes. That matrix is made only if the classes are few.
struct TextCosines {
  const Directions& text;
  Context& context;
  std::optional<Rows> table;
  std::optional<Panels> u;

  TextCosines(const Directions& text, Context& context) : text(text), context(context) {
    if (text.count <= 2 * text.width) {
      table = cosines(text, context);
      return;
    }
    u.emplace(text.count, text.width, context);
    parallel_rows(text.count, text.count * text.width * kStep, context, [&](int64_t start, int64_t count) {
      for (int64_t c = start; c < start + count; ++c) set_row(*u, c, text.rows.at(c).data, text.inverse[c]);
    });
  }

  // U U' x.
  Rows times(const Panels& x) const {
    const Rows out(text.count, x.columns, context);
    if (table) {
      parallel_rows(text.count, text.count * text.count * x.columns, context, [&](int64_t start, int64_t count) {
        multiply_rows(count, {(*table)[start], table->stride}, x, out[start], out.stride);
      });
      return out;
    }
    const Panels crossed(text.width, x.columns, context);
    parallel(x.count() * u->count(), text.count * text.width * x.columns, context, [&](int64_t index, int64_t) {
      const int64_t panel = index / u->count(), band = index % u->count();
      multiply({u->width(band), text.count, whole_vectors(x.width(panel)), {(*u)[band], 1, kPanel}, x[panel],
                crossed[panel] + band * kPanel * kPanel});
    });
    each_row_of_product(text, crossed, context,
                        [&](int64_t c, const float* row) { copy_scaled(row, text.inverse[c], x.columns, out[c]); });
    return out;
  }

  // The sum of squares along each class's row of T.
  std::vector<double> squares(const Classes& classes) const {
    std::vector<double> weights(text.count), out(text.count);
    for (int64_t c = 0; c < text.count; ++c)
      weights[c] = double(classes.starts[c + 1] - classes.starts[c]) * text.size[c] * text.size[c];
    if (table) {
      for (int64_t other = 0; other < text.count; ++other) {  // the table is symmetric
        const float* row = (*table)[other];
        for (int64_t c = 0; c < text.count; ++c) out[c] += weights[other] * row[c] * row[c];
      }
      return out;
    }
    const Panels moments = second_moments(text, context, [&](int64_t c) { return weights[c]; });
    each_row_of_product(text, moments, context, [&](int64_t c, const float* row) {
      out[c] = dot<double>(text.rows.at(c).data, row, text.width) * text.inverse[c] * text.inverse[c];
    });
    return out;
  }
};

}  // namespace

void linear_alignment(const Alignment& p, const Directions& v, const Classes& classes, const Directions& text,
                      RowTerms* terms, Context& context) {
  const int64_t width = p.width, *of_row = classes.of_row.data();
  const double kept = kept_rows(p);
  const TextCosines text_cosines(text, context);
  const std::vector<double> tt = text_cosines.squares(classes);

  // The half of the gradient that has the row's own a and b.
  const auto both_sizes = [&](int64_t i) { return v.size[i] * text.size[of_row[i]]; };
  const Rows tv = text_cosines.times(class_sums(v, classes, context, both_sizes));
  const Panels vv = second_moments(v, context, [&](int64_t i) { return v.size[i] * v.size[i]; });
  each_row_of_product(v, vv, context, [&](int64_t i, const float* gv) {
    const float *x = v.rows.at(i).data, *mixed = tv[of_row[i]], s = v.inverse[i];
    float* out = p.gradient + i * width;
    if (s == 0) {
      terms[i] = row_terms({0, tt[of_row[i]], 0}, p.cosine, kept);
      std::fill_n(out, width, 0.f);
      return;
    }
    const RowSums<double> sums{dot<double>(x, gv, width) * s * s, tt[of_row[i]], dot<double>(x, mixed, width) * s};
    const RowTerms own = terms[i] = row_terms(sums, p.cosine, kept);
    const float halves = p.cosine ? 2 : 1;  // its rows all have the same a and b, so the other half is this one again
    for (int64_t d = 0; d < width; ++d)
      out[d] = s * (halves * (own.a * (s * gv[d]) - own.b * mixed[d]) - own.radial * (s * x[d]));
  });
  if (p.cosine) return;

  // The half that has the other rows' a and b. These are near 1 / N^2: unless raised, they would underflow short rows.
  const float up = kept * kept;
  const Rows tbv = text_cosines.times(class_sums(v, classes, context, [&](int64_t i) { return up * terms[i].b; }));
  const Panels vav = second_moments(v, context, [&](int64_t i) { return up * terms[i].a; });
  each_row_of_product(v, vav, context, [&](int64_t i, const float* gav) {
    const float *mixed = tbv[of_row[i]], s = v.inverse[i], size = v.size[i], text_size = text.size[of_row[i]];
    if (s == 0) return;
    float* out = p.gradient + i * width;
    const float shared = s * size, down = 1 / up;
    for (int64_t d = 0; d < width; ++d) out[d] += shared * (down * (shared * gav[d] - text_size * mixed[d]));
  });
}

}  // namespace langguide::cpu
