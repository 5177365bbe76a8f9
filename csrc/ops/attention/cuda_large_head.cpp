// Attention with head sizes above 256 on CUDA tensors: workspaces and launches.
#include "kernels/attention/sm90/large_head/params.h"
#include "ops/attention/device_geometry.h"
#include "ops/attention/large_head.h"
#include "ops/common/cuda.h"

namespace torchweld::attention::large_head {
namespace {

// Owns what the kernels read, where that is not the caller's own tensor.
struct KernelInputs {
  Tensor q, k, v;
  DeviceGeometry geometry;
  Params params;

  KernelInputs(const Args& args, const Tensor& out, const Tensor& lse)
      : q(with_aligned_heads(args.q)), k(with_aligned_heads(args.k)), v(with_aligned_heads(args.v)), geometry(args) {
    params = {.dtype = dtype_of(out),
              .geometry = geometry.get(),
              .rows = RowLayout::of(static_cast<int>(q.size(2)), static_cast<int>(k.size(2))),
              .key_dim = static_cast<int>(q.size(3)),
              .value_dim = static_cast<int>(v.size(3)),
              .q = head_tensor(q),
              .k = head_tensor(k),
              .v = head_tensor(v),
              .out = head_tensor(out),
              .scale = static_cast<float>(args.scale()),
              .softcap = static_cast<float>(args.softcap.value_or(0)),
              .lse = lse.data_ptr<float>()};
  }
};

}  // namespace

Results forward(const Args& args) {
  const CudaScope cuda(args.q);
  auto [out, lse, max_logit] = args.allocate();
  const KernelInputs inputs(args, out, lse);
  const Params& params = inputs.params;
  const auto [plan, scratch] = plan_in_workspace(
      out, [&](Arena& arena) { return plan_forward(params.geometry, params.rows, cuda.gpu().num_sms, arena); });
  const Tensor sink = is_given(args.sink) ? args.sink->to(at::kFloat).contiguous() : Tensor();
  const Tensor row_maxima = args.return_max_logit ? at::empty_like(lse) : Tensor();
  cuda.launch(TORCHWELD_SM90(launch_forward), {params, plan, floats_or_null(sink), floats_or_null(row_maxima)});
  if (args.return_max_logit) at::amax_out(max_logit, row_maxima.transpose(0, 1), {1, 2});
  return {out, lse, max_logit};
}

Gradients backward(const BackwardArgs& backward) {
  const Args& args = backward.forward;
  const CudaScope cuda(args.q);
  auto [grad_q, grad_k, grad_v, grad_q_rope, grad_k_rope, grad_sink] = backward.allocate();
  const Tensor out = with_aligned_heads(backward.out), grad_out = with_aligned_heads(backward.grad_out);
  const Tensor lse = backward.lse.contiguous(), grad_lse = contiguous_or_undefined(backward.grad_lse);
  const KernelInputs inputs(args, out, lse);
  const Params& params = inputs.params;
  const auto [plan, scratch] = plan_in_workspace(
      out, [&](Arena& arena) { return plan_backward(params.geometry, params.rows, cuda.gpu().num_sms, arena); });
  const Tensor deltas = at::empty_like(lse);
  cuda.launch(TORCHWELD_SM90(launch_backward),
              {params, plan, head_tensor(grad_out), floats_or_null(grad_lse), head_tensor(grad_q), head_tensor(grad_k),
               head_tensor(grad_v), deltas.data_ptr<float>()});
  if (is_given(args.sink)) grad_sink.copy_(backward.sink_gradient(deltas));
  return {grad_q, grad_k, grad_v, grad_q_rope, grad_k_rope, grad_sink};
}

}  // namespace torchweld::attention::large_head
