// The bfloat16 kernels' matrix product: oneDNN's routine for small matrices, which torch exports.
// oneDNN chooses the instructions, AMX or AVX512-BF16.
#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>

#include "losses.h"

namespace langguide::cpu {
namespace {

// The part of the product from depth `start` to `end`.
void multiply_part(const PairProduct& p, int64_t start, int64_t end) {
  if (start == end) return;
  const auto* left = reinterpret_cast<const at::BFloat16*>(p.left.data + start);
  const auto* right = reinterpret_cast<const at::BFloat16*>(p.right.data + start * p.right.stride);
  const int64_t depth = 2 * (end - start), left_stride = 2 * p.left.stride;  // these two count numbers, not pairs
  const bool add = p.add || start > 0;
  at::native::cpublas::brgemm(p.rows, p.columns, depth, left_stride, p.right.stride, p.out.stride, add, left, right,
                              p.out.data);
}

// Torch refuses the product if it was built without the routine, or if oneDNN is held to older instructions.
bool torch_accepts_a_product() {
  const float zero = 0;
  float out;
  try {
    multiply_pairs({.rows = 1, .depth = 1, .columns = 1, .left = {&zero, 1}, .right = {&zero, 1}, .out = {&out, 1}});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void multiply_pairs(const PairProduct& p) {
  constexpr int64_t kTileDepth = 16;  // of an AMX tile. Each part is whole tiles, or less than one
  const int64_t whole = p.depth / kTileDepth * kTileDepth;
  multiply_part(p, 0, whole);
  multiply_part(p, whole, p.depth);
  at::native::cpublas::brgemm_release();  // the next user of this thread's tiles may configure them differently
}

bool can_multiply_pairs() {
  if (!at::globalContext().userEnabledMkldnn()) return false;
  static const bool accepted = torch_accepts_a_product();
  return accepted;
}

}  // namespace langguide::cpu
