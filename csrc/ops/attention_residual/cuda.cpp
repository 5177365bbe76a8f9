// attention_residual on CUDA tensors: routing, layouts, workspaces and launches.
#include <span>

#include "kernels/attention_residual/params.h"
#include "ops/attention_residual/shapes.h"
#include "ops/common/cuda.h"

namespace torchweld::attention_residual {
namespace {

// The parameters that both directions share, and the tensors that they borrow.
struct Launch {
  Params params;
  std::vector<Tensor> borrowed;

  Launch(const CudaScope& cuda, const Call& call, const Tensor& statistics, at::TensorList leading_inputs,
         at::ArrayRef<void*> results) {
    const int tokens = static_cast<int>(call.tokens()), width = static_cast<int>(call.width());
    const Dtype dtype = dtype_of(call.values[0]);
    params = {.dtype = dtype,
              .tokens = tokens,
              .width = width,
              .depth = static_cast<int>(call.depth().expect_int()),
              .query = any_floats(borrow(call.query.contiguous())),
              .norm_weight = any_floats(borrow(call.norm_weight.contiguous())),
              .eps = static_cast<float>(call.eps),
              .share_of_column = static_cast<float>(1.0 / width),
              .statistics = static_cast<float2*>(borrow(statistics.contiguous()).data_ptr())};
    for (const Tensor& input : leading_inputs) add_input(input);
    for (const Tensor& layer : layers_of(call.values, call.stacked)) add_input(layer);
    AlignmentOfRows lying(width, size_of(dtype));
    for (const Matrix& input : std::span(params.inputs, params.input_count)) lying.add(input.data, input.stride);
    for (size_t index = 0; index < results.size(); ++index) lying.add(params.results[index] = results[index], width);
    params.alignment = lying.alignment();
    // A row that nearly fills the largest team has no room for its phase.
    if (width_with_phase(width, size_of(dtype)) > kLargestTeam * kThreadColumns) params.alignment = Alignment::kAny;
    const int resident = resident_threads(!leading_inputs.empty(), params.alignment);
    params.plan = plan_rows({tokens, width, size_of(dtype), params.alignment}, kLargestTeam, resident,
                            cuda.gpu().multiprocessors);
  }

 private:
  const Tensor& borrow(Tensor tensor) { return borrowed.emplace_back(std::move(tensor)); }

  void add_input(const Tensor& tensor) {
    const Tensor rows = tensor.is_contiguous() ? tensor : tensor.reshape({params.tokens, params.width});
    const Tensor& input = borrow(rows.stride(-1) == 1 ? rows : rows.contiguous());
    const int64_t stride = input.is_contiguous() ? params.width : input.stride(0);
    params.inputs[params.input_count++] = {input.const_data_ptr(), stride};
  }
};

Results cuda_forward(const Call& call) {
  const CudaScope cuda(call.query);
  const Backend backend = route(call.problem(), cuda.gpu().capability, call.backend);
  if (backend == Backend::kAten || call.values[0].numel() == 0) return aten_forward(call);

  const auto [out, statistics] = call.allocate();
  const Launch launch(cuda, call, statistics, {}, {out.data_ptr()});
  cuda.launch(launch_forward, launch.params);
  return {out, statistics};
}

Gradients cuda_backward(const BackwardCall& backward) {
  const Call& call = backward.forward;
  const CudaScope cuda(call.query);
  const Backend backend = route_quietly(call.problem(), cuda.gpu().capability, call.backend);
  if (backend == Backend::kAten || call.values[0].numel() == 0) return aten_backward(backward);

  const Gradients gradients = backward.allocate();
  std::vector<void*> results(call.depth().expect_int());
  for (size_t layer = 0; layer < results.size(); ++layer) {
    results[layer] = call.stacked ? static_cast<char*>(gradients[0].data_ptr()) + layer * backward.out.nbytes()
                                  : gradients[layer].data_ptr();
  }
  Launch launch(cuda, call, backward.statistics, {backward.grad_out, backward.out}, results);
  Params& params = launch.params;
  const Tensor partials = at::empty({2, params.plan.runs, params.width}, backward.statistics.options());
  params.query_partials = partials.data_ptr<float>();
  params.norm_weight_partials = params.query_partials + partials.stride(0);
  params.grad_query = any_floats(gradients[call.values.size()]);
  params.grad_norm_weight = any_floats(gradients.back());
  cuda.launch(launch_backward, params);
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchweld, CUDA, library) {
  Forward::implement<cuda_forward>(library, "_attention_residual_fwd");
  Backward::implement<cuda_backward>(library, "_attention_residual_bwd");
}

}  // namespace torchweld::attention_residual
