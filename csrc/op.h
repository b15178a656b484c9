// From tensors to the kernels' plain structs, with every check that memory safety rests on.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include <optional>
#include <tuple>
#include <vector>

#include "losses.h"

namespace langguide {

using at::Tensor;
using Optional = const std::optional<Tensor>&;
using Pair = std::tuple<Tensor, Tensor>;
using Outputs = std::tuple<Tensor, Tensor, Tensor, Tensor>;  // both losses, then their gradients; undefined if absent

inline Type type_of(at::ScalarType type) {
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kHalf || type == at::kBFloat16,
                   "the fused losses take float32, float16 or bfloat16, not ", type, ": use backend=\"torch\"");
  return type == at::kFloat ? Type::float32 : type == at::kHalf ? Type::float16 : Type::bfloat16;
}

inline at::Device device_of(Optional first, Optional second) {
  TORCH_CHECK(first || second, "the fused losses need at least one input");
  return (first ? first : second)->device();
}

// One call of the op. It owns the scratch memory and any contiguous copies, all from torch's allocator.
template <class Context>
struct Call : Context {
  const at::TensorOptions floats;
  c10::Allocator* const allocator;
  std::vector<c10::DataPtr> scratch;
  std::vector<Tensor> held;
  Tensor losses[2], gradients[2];

  Call(at::Device device, c10::Allocator* allocator)
      : floats(at::TensorOptions(device).dtype(at::kFloat)), allocator(allocator) {}

  void* allocate(int64_t bytes) override { return scratch.emplace_back(allocator->allocate(bytes)).get(); }

  template <class T>
  const T* read(Optional tensor, const char* name, at::IntArrayRef shape) {
    TORCH_CHECK(tensor, name, " is missing");
    TORCH_CHECK(tensor->device() == floats.device(), name, " is on ", tensor->device(), ", not ", floats.device());
    TORCH_CHECK_VALUE(tensor->sizes() == shape, name, " has shape ", tensor->sizes(), ", not ", shape);
    return held.emplace_back(tensor->contiguous()).template const_data_ptr<T>();
  }

  // Also makes the outputs of loss `index`. No kernel runs on an empty batch, whose loss is zero.
  Batch batch(int index, Optional input, Optional labels, Optional table) {
    if (!input) return {};
    TORCH_CHECK_VALUE(input->dim() == 2 && input->size(1) > 0, "expected inputs [N, width], not ", input->sizes());
    TORCH_CHECK_VALUE(table && table->dim() == 2 && (table->numel() > 0 || input->numel() == 0),
                      "expected a table [classes, width]");
    TORCH_CHECK(input->device() == floats.device(), "features and embeddings are on different devices");
    const int64_t rows = input->size(0);
    const Type type = type_of(input->scalar_type());
    const Tensor dense = held.emplace_back(input->contiguous());
    losses[index] = rows ? at::empty({}, floats) : at::zeros({}, floats);
    gradients[index] = at::empty(input->sizes(), floats);
    return {.data = dense.const_data_ptr(),
            .type = type,
            .labels = read<int64_t>(labels, "labels", {rows}),
            .rows = rows,
            .width = input->size(1),
            .classes = table->size(0),
            .loss = losses[index].data_ptr<float>(),
            .gradient = gradients[index].data_ptr<float>()};
  }

  Alignment alignment(Optional features, Optional text_rows, Optional text, bool cosine) {
    const Batch b = batch(0, features, text_rows, text);
    if (!features) return {};
    return {b, read<float>(text, "text", text->sizes()), text->size(1), cosine};
  }

  // The labels are classes [N], or probabilities [N, classes].
  Gaussian gaussian(Optional embeddings, Optional labels, Optional mean, Optional var, double tau) {
    if (!embeddings) return {};
    const bool mixed = labels && labels->dim() == 2;
    const Batch b = batch(1, embeddings, mixed ? at::zeros({labels->size(0)}, floats.dtype(at::kLong)) : labels, mean);
    const int64_t shape[] = {b.classes, b.width};
    Gaussian p{b, read<float>(mean, "mean", shape), read<float>(var, "var", shape), float(tau)};
    if (!mixed) return p;
    Tensor means = at::empty({b.rows, b.width}, floats);
    at::mm_out(means, *labels, *mean);  // an out= call, which autocast leaves in float32
    p.mixed_means = read<float>(means, "mixed means", {b.rows, b.width});
    p.masses = read<float>(labels->sum(1), "labels", {b.rows});
    return p;
  }

  // `out` is contiguous, and of the gradient's size.
  Scaling scaling(Optional gradient, const Tensor& weight, const Tensor& out) {
    // Autograd lets the gradient of a scalar arrive on another device.
    const float* factor = read<float>(weight.device() == floats.device() ? weight : weight.to(floats), "weight", {});
    return {read<float>(gradient, "gradient", out.sizes()), factor, out.data_ptr(), type_of(out.scalar_type()),
            out.numel()};
  }

  Outputs outputs() const { return {losses[0], losses[1], gradients[0], gradients[1]}; }
};

}  // namespace langguide
