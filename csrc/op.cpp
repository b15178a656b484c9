// torch.ops.langguide: the schemas, shapes for tracing, autograd and the CPU implementation.
#include "op.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

namespace langguide {
namespace {

struct CpuCall : Call<cpu::Context> {
  size_t reused = 0;

  CpuCall() : Call(at::kCPU, c10::GetCPUAllocator()) {
    uint32_t count = 1;
    torch_get_num_threads(&count);
    threads = count;
  }

  // Each calling thread keeps its small blocks. Freed, they often go back to the system, and faulting their pages in
  // again takes longer than the loss.
  void* allocate(int64_t bytes) override {
    if (bytes > (2 << 20)) return Call::allocate(bytes);
    thread_local std::vector<std::pair<c10::DataPtr, int64_t>> blocks;
    auto& [block, size] = reused++ < blocks.size() ? blocks[reused - 1] : blocks.emplace_back();
    if (size < bytes) {
      block = allocator->allocate(bytes);
      size = bytes;
    }
    return block.get();
  }

  // On torch's own pool, through its C interface: no OpenMP flags, and no second pool.
  void spread(int64_t workers, const std::function<void(int64_t)>& work) override {
    auto run = [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) work(worker);
    };
    const auto call = [](int64_t begin, int64_t end, void* f) { (*static_cast<decltype(run)*>(f))(begin, end); };
    TORCH_CHECK(torch_parallel_for(0, workers, 1, call, &run) == AOTI_TORCH_SUCCESS, "a loss's thread failed");
  }

  Tensor scratch_of(at::IntArrayRef shape) {
    return at::from_blob(take<float>(c10::multiply_integers(shape)), shape, floats);
  }

  // The same loss, with its input in float32.
  template <class Loss>
  Loss widened(Loss p, const Tensor& input) {
    if (p.type == Type::float32) return p;
    p.data = scratch_of(input.sizes()).copy_(input).const_data_ptr();
    p.type = Type::float32;
    return p;
  }
};

void check_labels(const Batch& p) {
  for (int64_t i = 0; i < p.rows; ++i)
    TORCH_CHECK_INDEX(p.labels[i] == kIgnore || (0 <= p.labels[i] && p.labels[i] < p.classes), "label ", p.labels[i],
                      " is out of range for ", p.classes, " text rows");
}

void run_alignment(const Alignment& p, const Tensor& features, CpuCall& call) {
#ifdef LANGGUIDE_BFLOAT16
  if (p.type == Type::bfloat16 && !prefers_linear(p) && cpu::can_multiply_pairs())
    return cpu::alignment_bfloat16(p, call);
#endif
  cpu::alignment(call.widened(p, features), call);
}

void run_gaussian(const Gaussian& p, const Tensor& embeddings, CpuCall& call) {
#ifdef LANGGUIDE_BFLOAT16
  if (p.type == Type::bfloat16 && !p.masses && cpu::can_multiply_pairs()) return cpu::gaussian_bfloat16(p, call);
#endif
  cpu::gaussian(call.widened(p, embeddings), call);
}

Outputs losses_cpu(Optional features, Optional text_rows, Optional text, bool cosine,
                   Optional embeddings, Optional labels, Optional mean, Optional var, double tau) {
  CpuCall call;
  const Alignment alignment = call.alignment(features, text_rows, text, cosine);
  const Gaussian gaussian = call.gaussian(embeddings, labels, mean, var, tau);
  check_labels(alignment);
  check_labels(gaussian);
  if (alignment.rows) run_alignment(alignment, *features, call);
  if (gaussian.rows) run_gaussian(gaussian, *embeddings, call);
  return call.outputs();
}

Outputs losses_meta(Optional features, Optional, Optional, bool, Optional embeddings, Optional, Optional,
                    Optional, double) {
  const auto floats = at::TensorOptions(device_of(features, embeddings)).dtype(at::kFloat);
  const auto loss = [&](Optional x) { return x ? at::empty({}, floats) : Tensor(); };
  const auto gradient = [&](Optional x) { return x ? at::empty_symint(x->sym_sizes(), floats) : Tensor(); };
  return {loss(features), loss(embeddings), gradient(features), gradient(embeddings)};
}

Pair scale_cpu(Optional first, Optional first_weight, at::ScalarType first_type, Optional second,
               Optional second_weight, at::ScalarType second_type) {
  CpuCall call;
  const auto scaled = [&](Optional gradient, Optional weight, at::ScalarType type) {
    if (!gradient) return Tensor();
    const auto shape = gradient->sizes();
    const Tensor out = type == at::kHalf ? call.scratch_of(shape) : at::empty(shape, call.floats.dtype(type));
    cpu::scale(call.scaling(gradient, weight.value(), out), call);
    return out.to(type);
  };
  return {scaled(first, first_weight, first_type), scaled(second, second_weight, second_type)};
}

Pair scale_meta(Optional first, Optional, at::ScalarType first_type, Optional second, Optional,
                at::ScalarType second_type) {
  const auto like = [](Optional x, at::ScalarType type) {
    return x ? at::empty_symint(x->sym_sizes(), x->options().dtype(type)) : Tensor();
  };
  return {like(first, first_type), like(second, second_type)};
}

template <class Signature>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

// In ordinary CPU memory: not a stand-in made by tracing, nor batched by vmap.
bool is_plain(const Tensor& x) { return x.is_cpu() && x.has_storage() && !x.key_set().has(c10::DispatchKey::Python); }

// The forward pass has already made the gradients, so backward only scales them.
struct Losses : torch::autograd::Function<Losses> {
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(torch::autograd::AutogradContext* context, Optional features, Optional embeddings,
                         const std::function<Outputs()>& run) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [alignment, gaussian, by_features, by_embeddings] = run();
    context->save_for_backward({by_features, by_embeddings});
    if (features) context->saved_data["0"] = features->scalar_type();
    if (embeddings) context->saved_data["1"] = embeddings->scalar_type();
    if (features && embeddings && features->requires_grad() != embeddings->requires_grad())
      context->mark_non_differentiable({features->requires_grad() ? gaussian : alignment});
    context->set_materialize_grads(false);
    return features && embeddings ? Tensors{alignment, gaussian} : Tensors{features ? alignment : gaussian};
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& upstream) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "the fused losses have no double backward: use backend=\"torch\"");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensors saved = context->get_saved_variables();
    std::optional<Tensor> gradients[2], weights[2];
    at::ScalarType types[2] = {at::kFloat, at::kFloat};
    // A graph that is about to be freed has no more use for its gradients, so the CPU scales them where they are.
    bool in_place = !torch::autograd::get_current_graph_task_keep_graph();
    for (int i : {0, 1}) {
      const Tensor& weight = i ? upstream.back() : upstream.front();  // one for each loss that was asked for
      if (!saved[i].defined() || !weight.defined()) continue;
      gradients[i] = saved[i];
      weights[i] = weight;
      types[i] = context->saved_data[i ? "1" : "0"].toScalarType();
      in_place &= types[i] == at::kFloat && is_plain(saved[i]) && is_plain(weight) && saved[i].is_contiguous();
    }
    Tensors out(3);
    if (in_place) {
      CpuCall call;
      for (int i : {0, 1})
        if (gradients[i]) cpu::scale(call.scaling(saved[i], *weights[i], out[i] = saved[i]), call);
    } else if (gradients[0] || gradients[1]) {
      static const auto op = find_op<decltype(scale_cpu)>("langguide::scale");
      std::tie(out[0], out[1]) = op.call(gradients[0], weights[0], types[0], gradients[1], weights[1], types[1]);
    }
    return out;
  }
};

Pair losses(Optional features, Optional text_rows, Optional text, bool cosine, Optional embeddings,
            Optional labels, Optional mean, Optional var, double tau) {
  for (const auto* frozen : {&text, &labels, &mean, &var})
    TORCH_CHECK(!*frozen || !(*frozen)->requires_grad(),
                "the fused losses give the text no gradient, nor the labels: detach them, or use backend=\"auto\"");
  static const auto op = find_op<decltype(losses_cpu)>("langguide::losses_and_gradients");
  const std::function<Outputs()> run = [&] {
    return op.call(features, text_rows, text, cosine, embeddings, labels, mean, var, tau);
  };
  const auto out = Losses::apply(features, embeddings, run);
  return {features ? out.front() : Tensor(), embeddings ? out.back() : Tensor()};
}

}  // namespace

// Bound with TORCH_LIBRARY and not pybind11, whose functions torch.compile cannot trace and which ties a build to one
// Python version.
// `losses` is the differentiable op, made of the next two. What belongs to a loss that was not asked for is None.
TORCH_LIBRARY(langguide, library) {
  const std::string arguments =
      "(Tensor? features, Tensor? text_rows, Tensor? text, bool cosine, Tensor? embeddings, "
      "Tensor? labels, Tensor? mean, Tensor? var, float tau)";
  library.def(("losses" + arguments + " -> (Tensor, Tensor)").c_str(), TORCH_FN(losses));
  library.def(("losses_and_gradients" + arguments + " -> (Tensor, Tensor, Tensor, Tensor)").c_str());
  library.impl("losses_and_gradients", c10::DispatchKey::CPU, TORCH_FN(losses_cpu));
  library.impl("losses_and_gradients", c10::DispatchKey::Meta, TORCH_FN(losses_meta));
  library.def(
      "scale(Tensor? first, Tensor? first_weight, ScalarType first_type, Tensor? second, Tensor? second_weight, "
      "ScalarType second_type) -> (Tensor, Tensor)");
  library.impl("scale", c10::DispatchKey::CPU, TORCH_FN(scale_cpu));
  library.impl("scale", c10::DispatchKey::Meta, TORCH_FN(scale_meta));
}

}  // namespace langguide
