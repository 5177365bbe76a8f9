// gated_delta_rule on CUDA tensors: routing, workspaces and launches.
#include "ops/common/cuda.h"
#include "kernels/gated_delta_rule/params.h"
#include "ops/gated_delta_rule/shapes.h"

namespace torchweld::gated_delta_rule {
namespace {

// Owns what the kernels read, where that is not the caller's own tensor, and their scratch memory.
struct Inputs {
  Tensor q, k, v, g, beta, initial_state, scratch;
  Params params;

  Inputs(const CudaScope& cuda, const Call& call, bool backward)
      : q(with_aligned_heads(call.q)),
        k(with_aligned_heads(call.k)),
        v(with_aligned_heads(call.v)),
        g(call.g.contiguous()),
        beta(call.beta.contiguous()),
        initial_state(contiguous_or_undefined(call.initial_state)),
        params{.gpu = cuda.gpu(),
               .dtype = dtype_of(q),
               .batch = static_cast<int>(q.size(0)),
               .tokens = static_cast<int>(q.size(1)),
               .key_heads = static_cast<int>(q.size(2)),
               .value_heads = static_cast<int>(v.size(2)),
               .scale = static_cast<float>(call.scale()),
               .normalize = call.qk_l2norm,
               .q = head_tensor(q),
               .k = head_tensor(k),
               .v = head_tensor(v),
               .g = any_floats(g),
               .beta = any_floats(beta),
               .initial_state = floats_or_null(initial_state)} {
    scratch = workspace(workspace_bytes(params, backward), q);
    params.workspace = scratch.data_ptr();
  }
};

Results cuda_forward(const Call& call) {
  const CudaScope cuda(call.q);
  const Backend backend = route(call.problem(), cuda.gpu().capability, call.backend);
  if (backend == Backend::kAten || call.v.numel() == 0) return aten_forward(call);

  const auto [out, final_state] = call.allocate();
  const Inputs inputs(cuda, call, false);
  cuda.launch(TORCHWELD_SM90(launch_forward_sm90), {inputs.params, head_tensor(out), floats_or_null(final_state)});
  return {out, final_state};
}

Gradients cuda_backward(const BackwardCall& backward) {
  const Call& call = backward.forward;
  const CudaScope cuda(call.q);
  const Backend backend = route_quietly(call.problem(), cuda.gpu().capability, call.backend);
  if (backend == Backend::kAten || call.v.numel() == 0) return aten_backward(backward);

  const Gradients gradients = backward.allocate();
  const auto& [grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state] = gradients;
  const Inputs inputs(cuda, call, true);
  const Tensor grad_out = with_aligned_heads(backward.grad_out);
  const Tensor grad_final_state = contiguous_or_undefined(backward.grad_final_state);
  cuda.launch(
      TORCHWELD_SM90(launch_backward_sm90),
      {inputs.params, head_tensor(grad_out), floats_or_null(grad_final_state), head_tensor(grad_q), head_tensor(grad_k),
       head_tensor(grad_v), any_floats(grad_g), any_floats(grad_beta), floats_or_null(grad_initial_state)});
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchweld, CUDA, library) {
  Forward::implement<cuda_forward>(library, "_gated_delta_rule_fwd");
  Backward::implement<cuda_backward>(library, "_gated_delta_rule_bwd");
}

}  // namespace torchweld::gated_delta_rule
