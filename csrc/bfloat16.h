// The tools of the bfloat16 kernels. The CPU multiplies bfloat16 numbers in pairs that share 32 bits, so a pair is held
// and moved as one float, and only the product looks inside it.
#pragma once

#include <immintrin.h>

#include "cpu.h"

namespace langguide::cpu {

using Words = uint32_t __attribute__((vector_size(sizeof(Vector))));

// Rounds both to bfloat16, and packs them end to end: each pair holds two neighbours.
inline Vector pack(Vector first, Vector second) { return Vector(_mm512_cvtne2ps_pbh(second, first)); }

// Rounds both to bfloat16, and pairs them lane by lane.
inline Vector pair(Vector low, Vector high) {
  constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words in_turn = kLane | ((kLane + kLanes) << 16);
  return Vector(_mm512_permutexvar_epi16(__m512i(in_turn), __m512i(pack(low, high))));
}

// Calls body(offset, some) along a row, with `some` the lanes in use. Only the last vector can have fewer than all.
template <class Body>
[[gnu::always_inline]] inline void each_vector(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
  if (offset < count) body(offset, count - offset);
}

// A bit for each of the first `some` lanes, from none to all.
inline __mmask16 first_lanes(int64_t some) { return (1 << std::clamp<int64_t>(some, 0, kLanes)) - 1; }

// The loads leave the other lanes zero.
inline Vector load(const float* from, int64_t some) { return _mm512_maskz_loadu_ps(first_lanes(some), from); }

inline Vector load(const uint16_t* from, int64_t some) {
  const __m256i narrow = _mm256_maskz_loadu_epi16(first_lanes(some), from);
  return Vector(Words(_mm512_cvtepu16_epi32(narrow)) << 16);
}

inline void store(float* to, Vector v, int64_t some) { _mm512_mask_storeu_ps(to, first_lanes(some), v); }

inline float sum_of(Vector v) { return _mm512_reduce_add_ps(v); }

// to[i] = the pair of low[i] and high[i], padded with zeros to whole vectors.
inline void pair_rows(const float* low, const float* high, int64_t count, float* to) {
  each_vector(count, [=](int64_t i, int64_t some) { store(to + i, pair(load(low + i, some), load(high + i, some))); });
}

// to = the values of `from`, rounded and packed, and padded with zeros to whole vectors.
// from(d, some) gives `some` of them, from place d on.
template <class Read>
void pack_row(Read from, int64_t count, float* to) {
  int64_t d = 0;
  for (; d + 2 * kLanes <= count; d += 2 * kLanes) store(to + d / 2, pack(from(d, kLanes), from(d + kLanes, kLanes)));
  if (d < count) store(to + d / 2, pack(from(d, count - d), from(d + kLanes, count - d - kLanes)));
}

// A row of a bfloat16 batch, with its inverse length as power * rest. It is read levelled: times the power of two,
// which brings it near unit length and changes no digit. A row with no direction has zero for both, and reads as zeros.
struct Row {
  const uint16_t* data = nullptr;
  float power = 0, rest = 0;
  Vector at(int64_t d, int64_t some) const { return power == 0 ? Vector{} : power * load(data + d, some); }
};

// Row i, which has no direction if it is ignored or past the end.
inline Row measure_row(const Batch& p, int64_t i) {
  if (i >= p.rows || p.labels[i] == kIgnore) return {};
  const uint16_t* data = static_cast<const uint16_t*>(p.data) + i * p.width;
  Vector sums = {}, other = {};
  each_vector(p.width, [&](int64_t d, int64_t some) {
    const Vector x = load(data + d, some);
    sums += x * x;
    std::swap(sums, other);  // so that an addition need not wait for the last
  });
  double squares = sum_of(sums + other);
  if (!is_moderate(squares)) {
    squares = 0;
    for (int64_t d = 0; d < p.width; ++d) {
      const double x = load(data + d, 1)[0];
      squares += x * x;
    }
  }
  const float inverse = inverse_length(squares);
  if (inverse == 0) return {};
  constexpr uint32_t kExponent = 0x7f800000;
  const float power = std::bit_cast<float>(std::bit_cast<uint32_t>(std::max(inverse, FLT_MIN)) & kExponent);
  return {data, power, inverse / power};
}

}  // namespace langguide::cpu
