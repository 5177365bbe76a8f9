// cross_entropy on CUDA tensors: routing, workspaces and launches.
#include "ops/common/cuda.h"
#include "kernels/cross_entropy/params.h"
#include "ops/cross_entropy/shapes.h"

namespace torchweld::cross_entropy {
namespace {

// The rows of `tensor`, if two strides can step through them. That covers slices such as logits[:, :-1].
std::optional<Rows> rows_of(const Tensor& tensor) {
  if (tensor.size(-1) > 1 && tensor.stride(-1) != 1) return std::nullopt;
  struct Run {
    int64_t size, stride;
  };
  c10::SmallVector<Run, 4> runs;  // innermost first
  for (int64_t axis = tensor.dim() - 2; axis >= 0; --axis) {
    if (tensor.size(axis) == 1) continue;
    if (!runs.empty() && tensor.stride(axis) == runs.back().size * runs.back().stride) {
      runs.back().size *= tensor.size(axis);
    } else {
      runs.push_back({tensor.size(axis), tensor.stride(axis)});
    }
  }
  if (runs.size() > 2) return std::nullopt;
  runs.resize(2, {1, 0});
  return Rows{tensor.data_ptr(), runs[0].size, runs[0].stride, runs[1].stride};
}

// Owns what the kernels read, where that is not the caller's own tensor.
struct Inputs {
  Tensor logits, target, class_weight, class_weight_sum;

  explicit Inputs(const Call& call)
      : logits(rows_of(call.input) ? call.input : call.input.contiguous()), target(call.target.contiguous()) {
    if (!is_given(call.weight)) return;
    class_weight = call.weight->to(at::kFloat).contiguous();
    if (call.label_smoothing > 0) class_weight_sum = class_weight.sum();
  }

  Params params(const Call& call, const Tensor& statistics, const Tensor& totals) const {
    return {.dtype = dtype_of(logits),
            .tokens = target.numel(),
            .classes = static_cast<int>(logits.size(-1)),
            .logits = rows_of(logits).value(),
            .target = any_indices(target),
            .class_weight = floats_or_null(class_weight),
            .class_weight_sum = floats_or_null(class_weight_sum),
            .ignore_index = call.ignore_index,
            .reduction = call.reduction == "none"  ? Reduction::kNone
                         : call.reduction == "sum" ? Reduction::kSum
                                                   : Reduction::kMean,
            .label_smoothing = static_cast<float>(call.label_smoothing),
            .z_loss = static_cast<float>(call.z_loss),
            .softcap = static_cast<float>(call.softcap.value_or(0)),
            .statistics = statistics.data_ptr<float>(),
            .totals = totals.data_ptr<float>()};
  }
};

Results cuda_forward(const Call& call) {
  const CudaScope cuda(call.input);
  const Backend backend = route(call.problem(), cuda.gpu().capability, call.backend);
  if (backend == Backend::kAten || call.target.numel() == 0) return aten_forward(call);

  const auto [loss, statistics, totals] = call.allocate();
  const Inputs inputs(call);
  const Params params = inputs.params(call, statistics, totals);
  const Tensor scratch = workspace(forward_workspace_bytes(params), loss);
  cuda.launch(launch_forward, {params, loss.data_ptr<float>(), scratch.data_ptr()});
  return {loss, statistics, totals};
}

void cuda_backward(const BackwardCall& backward, const Tensor& grad_input) {
  const Call& call = backward.forward;
  const CudaScope cuda(call.input);
  const Backend backend = route_quietly(call.problem(), cuda.gpu().capability, call.backend);
  if (backend == Backend::kAten || call.target.numel() == 0) return aten_backward(backward, grad_input);

  const Inputs inputs(call);
  const Tensor statistics = backward.statistics.contiguous(), totals = backward.totals.contiguous();
  const Tensor grad_loss = backward.grad_loss.contiguous();
  // Only an in-place gradient can be unreachable, and then the logits are a copy that may be overwritten.
  const Tensor& destination = rows_of(grad_input) ? grad_input : inputs.logits;
  cuda.launch(launch_backward,
              {inputs.params(call, statistics, totals), grad_loss.data_ptr<float>(), rows_of(destination).value()});
  if (!destination.is_same(grad_input)) grad_input.copy_(destination);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchweld, CUDA, library) {
  Forward::implement<cuda_forward>(library, "_cross_entropy_fwd");
  BackwardOps<cuda_backward>::implement(library);
}

}  // namespace torchweld::cross_entropy
