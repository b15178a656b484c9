// The CUDA implementation of torch.ops.langguide. It runs on the inputs' device and its current stream.
#include <ATen/ops/addmm.h>
#include <ATen/ops/sort.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "op.h"

namespace langguide {
namespace {

struct CudaCall : Call<gpu::Context> {
  const c10::cuda::CUDAGuard guard;

  explicit CudaCall(at::Device device) : Call(device, c10::cuda::CUDACachingAllocator::get()), guard(device) {
    stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
  }

  // A tensor that lies in the kernels' own memory.
  template <class T>
  Tensor view(const T* data, at::IntArrayRef shape, at::IntArrayRef strides) const {
    return at::for_blob(const_cast<T*>(data), shape)
        .strides(strides)
        .options(floats.dtype(c10::CppTypeToScalarType<T>::value))
        .target_device(floats.device())
        .make_tensor();
  }

  Tensor view(gpu::Matrix m) const { return view(m.data, {m.rows, m.columns}, {m.row_stride, m.column_stride}); }

  // Through torch, so that its TF32 setting decides on tensor cores and the build needs no cuBLAS of its own.
  void multiply(gpu::Matrix a, gpu::Matrix b, float* out, bool add) override {
    Tensor result = view({out, a.rows, b.columns, b.columns, 1});
    at::addmm_out(result, result, view(a), view(b), add ? 1 : 0);  // an out= call, which autocast leaves in float32
  }

  void sort(const int* keys, int64_t count, int* sorted, int64_t* places) override {
    Tensor values = view(sorted, {count}, {1}), indices = view(places, {count}, {1});
    at::sort_out(values, indices, view(keys, {count}, {1}), /*stable=*/true, /*dim=*/0, /*descending=*/false);
  }
};

Outputs losses_cuda(Optional features, Optional text_rows, Optional text, bool cosine,
                    Optional embeddings, Optional labels, Optional mean, Optional var, double tau) {
  CudaCall call(device_of(features, embeddings));
  const Alignment alignment = call.alignment(features, text_rows, text, cosine);
  const Gaussian gaussian = call.gaussian(embeddings, labels, mean, var, tau);
  gpu::losses(alignment, gaussian, call);
  return call.outputs();
}

Pair scale_cuda(Optional first, Optional first_weight, at::ScalarType first_type, Optional second,
                Optional second_weight, at::ScalarType second_type) {
  CudaCall call(device_of(first, second));
  const auto job = [&](Optional gradient, Optional weight, at::ScalarType type, Tensor& out) -> Scaling {
    if (!gradient) return {};
    out = at::empty(gradient->sizes(), call.floats.dtype(type));
    return call.scaling(gradient, weight.value(), out);
  };
  Pair out;
  gpu::scale(job(first, first_weight, first_type, std::get<0>(out)),
             job(second, second_weight, second_type, std::get<1>(out)), call);
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(langguide, CUDA, library) {
  library.impl("losses_and_gradients", TORCH_FN(losses_cuda));
  library.impl("scale", TORCH_FN(scale_cuda));
}

}  // namespace langguide
