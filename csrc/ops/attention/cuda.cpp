// Attention on CUDA tensors: workspaces and launches.
#include "ops/common/cuda.h"

#include <torch/library.h>

#include "kernels/attention/accumulate.h"
#include "kernels/attention/dropout.h"
#include "kernels/attention/keyless_queries.h"
#include "kernels/attention/mask_plan.h"
#include "kernels/attention/params.h"
#include "ops/attention/args.h"
#include "ops/attention/device_geometry.h"
#include "ops/attention/large_head.h"
#include "ops/attention/listed_keys.h"

namespace torchweld::attention {
namespace {

// The kernels read the rope features in place if they start a swizzle atom in shared memory, as in every known model.
bool reads_rope_in_place(const Args& args) {
  return args.has_rope() && args.q.size(3) % 64 == 0 && args.q_rope->size(3) > 0;
}

HeadTensor head_tensor_or_null(const Tensor& tensor) { return tensor.defined() ? head_tensor(tensor) : HeadTensor{}; }

// The kernels move FP8 features in pairs.
HeadTensor operand(const Tensor& tensor) {
  const HeadTensor whole = head_tensor_or_null(tensor);
  if (!tensor.defined() || tensor.element_size() > 1) return whole;
  return {whole.data, whole.batch_stride / 2, whole.token_stride / 2, whole.head_stride / 2};
}

// Owns what the kernels read, where that is not the caller's own tensor.
struct Inputs {
  Tensor q, k, v, q_rope, k_rope;
  DeviceGeometry geometry;
  Tensor key_lists;
  Params params;
  MaskShape mask_shape{};
  MaskParams mask{};

  Inputs(const Args& args, const OptionalTensor& indices, const Tensor& out, const Tensor& lse)
      : v(with_aligned_heads(args.v)), geometry(args), key_lists(contiguous_or_undefined(indices)) {
    const bool joins = args.has_rope() && !reads_rope_in_place(args);
    q = with_aligned_heads(joins ? at::cat({args.q, *args.q_rope}, 3) : args.q);
    k = with_aligned_heads(joins ? at::cat({args.k, args.k_rope->expand({-1, -1, args.k.size(2), -1})}, 3) : args.k);
    if (reads_rope_in_place(args)) {
      q_rope = with_aligned_heads(*args.q_rope);
      k_rope = with_aligned_heads(*args.k_rope);
    }

    params = {.dtype = dtype_of(out),
              .sizes = {.q_heads = static_cast<int>(q.size(2)),
                        .k_heads = static_cast<int>(k.size(2)),
                        .key_dim = static_cast<int>(args.key_dim()),
                        .main_dim = static_cast<int>(q.size(3)),
                        .value_dim = static_cast<int>(v.size(3))},
              .geometry = geometry.get(),
              .q = {operand(q), operand(q_rope)},
              .k = {operand(k), operand(k_rope)},
              .v = operand(v),
              .scale = static_cast<float>(args.scale()),
              .softcap = static_cast<float>(args.softcap.value_or(0)),
              .dropout_p = static_cast<float>(args.dropout_p),
              .dropout_threshold = dropout::threshold(args.dropout_p),
              .dropout_seed = is_given(args.dropout_seed) ? args.dropout_seed->data_ptr<int64_t>() : nullptr,
              .out = head_tensor(out),
              .lse = lse.data_ptr<float>()};
    params.k.rope.head_stride = 0;
    if (is_given(args.mask) || key_lists.defined()) describe_mask(args);
  }

  bool has_mask() const { return mask_shape.heads > 0; }

  // Plans and launches the kernels that read the mask. Their results live as long as `scratch`.
  template <class MakePlan>
  MaskPlan tile_mask(const CudaScope& cuda, Tensor& scratch, const MakePlan& make_plan) const {
    if (!has_mask()) return {};
    MaskParams planned = mask;
    std::tie(planned.plan, scratch) = plan_in_workspace(q, make_plan);
    cuda.launch(launch_tile_mask, planned);
    return planned.plan;
  }

 private:
  // The band and the padding become part of the mask, so the main kernels see whole sequences.
  void describe_mask(const Args& args) {
    const Geometry given = mask.geometry = params.geometry;
    params.geometry = {.batch = given.batch,
                       .q_tokens = given.q_tokens,
                       .k_tokens = given.k_tokens,
                       .band = {Band::kOpen, Band::kOpen},
                       .dilation = 1,
                       .packed_sequences = -1};
    if (key_lists.defined()) {
      mask_shape = {given.batch, static_cast<int>(key_lists.size(2))};
      mask.lists = {any_indices(key_lists), static_cast<int>(key_lists.size(3))};
      return;
    }
    const Tensor& booleans = *args.mask;
    const auto stride = [&](int axis) { return booleans.size(axis) == 1 ? 0 : booleans.stride(axis); };
    mask.booleans = {static_cast<const uint8_t*>(booleans.const_data_ptr()), stride(0), stride(1), stride(2),
                     stride(3)};
    const bool is_padded = is_given(args.seqused_k) || is_given(args.leftpad_k);
    mask_shape = {stride(0) != 0 || is_padded ? given.batch : 1, stride(1) != 0 ? params.sizes.q_heads : 1};
  }
};

Results launch_forward(const CudaScope& cuda, Backend backend, const Args& args,
                       const std::array<Tensor, 3>& descales = {}, const OptionalTensor& indices = kAbsent) {
  auto [out, lse, max_logit] = args.allocate();
  const Inputs inputs(args, indices, out, lse);
  const Params& params = inputs.params;
  const bool allows_large_block_m = backend == kSm90 && !inputs.has_mask() &&
                                    supports_large_block_m(params.sizes.key_dim, params.sizes.value_dim,
                                                           args.is_float8(), params.has_softcap_or_dropout());
  ForwardPlan plan;
  Tensor scratch, mask_scratch;
  std::tie(plan, scratch) = plan_in_workspace(out, [&](Arena& arena) {
    return plan_forward(params.geometry, params.sizes, cuda.gpu().num_sms, allows_large_block_m, arena,
                        inputs.mask_shape.heads);
  });
  plan.scheduler.skips_single_tokens =
      may_have_many_single_tokens(params.geometry) && plan.splits == 1 && !args.is_float8();
  const MaskPlan mask = inputs.tile_mask(cuda, mask_scratch, [&](Arena& arena) {
    return plan_forward_mask(plan, backend == kSm90, inputs.mask_shape, params.geometry, params.sizes, arena);
  });
  const Tensor sink = is_given(args.sink) ? args.sink->to(at::kFloat).contiguous() : Tensor();
  const Tensor row_maxima = args.return_max_logit
                                ? at::empty({plan.splits * lse.size(0), lse.size(1), lse.size(2)}, lse.options())
                                : Tensor();
  const ForwardParams all{params,
                          plan,
                          floats_or_null(sink),
                          floats_or_null(row_maxima),
                          args.is_float8(),
                          floats_or_null(descales[0]),
                          floats_or_null(descales[1]),
                          floats_or_null(descales[2]),
                          mask.tiled};
  cuda.launch(backend == kSm90 ? TORCHWELD_SM90(launch_forward_sm90) : launch_forward_sm80, all);
  if (plan.scheduler.skips_single_tokens) cuda.launch(launch_single_tokens, all);
  if (args.return_max_logit) at::amax_out(max_logit, row_maxima.transpose(0, 1), {1, 2});
  return {out, lse, max_logit};
}

Results cuda_forward(const Args& args, Backend backend) {
  if (large_head::is_needed(args)) return padded_forward(args, large_head::forward);
  return padded_forward(args, [&](const Args& padded) { return launch_forward(CudaScope(args.q), backend, padded); });
}

Results cuda_float8(const Float8Args& float8, Backend backend) {
  const Args& args = float8.forward;
  if (is_given(args.mask)) return widened_forward(float8);
  const CudaScope cuda(args.q);
  const bool rows_are_aligned = args.key_dim() % 16 == 0 && args.v.size(3) % 16 == 0;
  if (backend != kSm90 || !rows_are_aligned || large_head::is_needed(args)) return widened_forward(float8);
  return launch_forward(cuda, backend, args,
                        {contiguous_or_undefined(float8.q_descale), contiguous_or_undefined(float8.k_descale),
                         contiguous_or_undefined(float8.v_descale)});
}

Gradients launch_backward(const BackwardArgs& backward, Backend backend, const OptionalTensor& indices = kAbsent) {
  const Args& args = backward.forward;
  const CudaScope cuda(args.q);
  auto [grad_q, grad_k, grad_v, grad_q_rope, grad_k_rope, grad_sink] = backward.allocate();
  const Tensor out = with_aligned_heads(backward.out), grad_out = with_aligned_heads(backward.grad_out);
  const Tensor lse = backward.lse.contiguous(), grad_lse = contiguous_or_undefined(backward.grad_lse);
  const Inputs inputs(args, indices, out, lse);
  const Params& params = inputs.params;
  const bool deterministic = args.deterministic || at::globalContext().deterministicAlgorithms();
  const BackwardKernel kernel = backward_kernel(params.sizes, backend == kSm90, cuda.gpu().num_sms);
  // The gradient of q is written last, so until then its memory is spare. With lists of keys it holds a copy of q.
  const std::span spare(static_cast<std::byte*>(grad_q.data_ptr()), is_given(indices) ? 0 : grad_q.nbytes());
  BackwardPlan plan;
  Tensor scratch, mask_scratch;
  std::tie(plan, scratch) = plan_in_workspace(out, [&](Arena& arena) {
    return plan_backward(params.geometry, params.sizes, kernel, deterministic, arena, spare, inputs.mask_shape.heads);
  });
  plan.scheduler.skips_single_tokens = may_have_many_single_tokens(params.geometry);
  const MaskPlan mask = inputs.tile_mask(cuda, mask_scratch, [&](Arena& arena) {
    return plan_backward_mask(plan, inputs.mask_shape, params.geometry, params.sizes, arena);
  });

  // The kernels write a gradient of k and v for each lane, and with the features that they read.
  const int64_t head_splits = plan.scheduler.head_splits;
  const auto room_for = [](const Tensor& gradient, const Tensor& as_read, int64_t heads) {
    if (!as_read.defined()) return Tensor();
    const std::array<int64_t, 4> shape = {as_read.size(0), as_read.size(1), heads, as_read.size(3)};
    return gradient.sizes().equals(shape) ? gradient : at::empty(shape, gradient.options());
  };
  const Tensor q_result = room_for(grad_q, inputs.q, args.q.size(2)),
               q_rope_result = room_for(grad_q_rope, inputs.q_rope, args.q.size(2));
  const Tensor k_result = room_for(grad_k, inputs.k, head_splits),
               k_rope_result = room_for(grad_k_rope, inputs.k_rope, head_splits);
  const Tensor v_result = room_for(grad_v, inputs.v, head_splits);
  const Tensor deltas = is_given(args.sink) ? at::empty_like(lse) : Tensor();
  BackwardParams all{params,
                     plan,
                     head_tensor(grad_out),
                     floats_or_null(grad_lse),
                     {head_tensor(q_result), head_tensor_or_null(q_rope_result)},
                     {head_tensor(k_result), head_tensor_or_null(k_rope_result)},
                     head_tensor(v_result),
                     floats_or_null(deltas),
                     mask.tiled};
  if (is_given(indices)) {
    all.q.main = head_tensor(grad_q);
    cuda.launch(launch_copy_without_keyless,
                {mask, params.geometry.q_tokens, params.sizes.key_dim, params.q.main, all.q.main});
  }
  cuda.launch(backend == kSm90 ? TORCHWELD_SM90(launch_backward_sm90) : launch_backward_sm80, all);
  if (plan.scheduler.skips_single_tokens) cuda.launch(launch_single_tokens, all);

  const auto collect = [&](Tensor gradient, const Tensor& result, int64_t first_feature) {
    if (gradient.numel() == 0 || gradient.is_same(result)) return;
    if (const int features = static_cast<int>(gradient.size(3)); features == result.size(3)) {
      return cuda.launch(launch_gqa_sum,
                         {params.dtype, result.data_ptr(), gradient.data_ptr(), gradient.numel() / features,
                          static_cast<int>(result.size(2) / gradient.size(2)), features});
    }
    at::sum_out(gradient, result.narrow(3, first_feature, gradient.size(3)).unflatten(2, {gradient.size(2), -1}), 3);
  };
  const bool in_place = reads_rope_in_place(args);
  collect(grad_q, q_result, 0);
  collect(grad_k, k_result, 0);
  collect(grad_v, v_result, 0);
  collect(grad_q_rope, in_place ? q_rope_result : q_result, in_place ? 0 : args.q.size(3));
  collect(grad_k_rope, in_place ? k_rope_result : k_result, in_place ? 0 : args.q.size(3));
  if (is_given(args.sink)) grad_sink.copy_(backward.sink_gradient(deltas));
  return {grad_q, grad_k, grad_v, grad_q_rope, grad_k_rope, grad_sink};
}

Gradients cuda_backward(const BackwardArgs& backward, Backend backend) {
  if (large_head::is_needed(backward.forward)) return padded_backward(backward, large_head::backward);
  return padded_backward(backward, [&](const BackwardArgs& padded) { return launch_backward(padded, backend); });
}

// PyTorch's own kernels reach only half of the bandwidth when dtypes are mixed.
void cuda_accumulate(const Tensor& sums, const Tensor& part, const OptionalTensor& shares) {
  const auto is_float = [&](const Tensor& tensor) {
    return tensor.dtype() == at::kFloat && tensor.device() == part.device();
  };
  const bool is_plain =
      part.dim() >= 3 && part.numel() > 0 && part[0].numel() < int64_t{1} << 33 && part.size(-1) % 8 == 0 &&
      at::isReducedFloatingType(part.scalar_type()) && part.element_size() == 2 && part.is_contiguous() &&
      is_aligned(part) && is_float(sums) && sums.sizes() == part.sizes() && sums[0].is_contiguous() &&
      is_aligned(sums) && sums.stride(0) % 4 == 0 &&
      (!is_given(shares) || (is_float(*shares) && shares->sizes() == part.sizes().slice(0, part.dim() - 1)));
  if (!is_plain || !kSm80.can_run_on({capability_of(part.device())}).ok()) return aten_accumulate(sums, part, shares);
  const CudaScope cuda(part);
  const Tensor dense_shares = contiguous_or_undefined(shares);
  cuda.launch(launch_accumulate, {.dtype = dtype_of(part),
                                  .batch = static_cast<int>(part.size(0)),
                                  .vectors = static_cast<int>(part[0].numel() / 8),
                                  .vectors_in_row = static_cast<int>(part.size(-1) / 8),
                                  .sums = sums.data_ptr<float>(),
                                  .batch_stride = sums.stride(0),
                                  .part = part.data_ptr(),
                                  .shares = floats_or_null(dense_shares)});
}

const Implementation<Forward, Backward, Float8Forward> kCudaKernels({kSm90, kSm80}, cuda_forward, cuda_backward,
                                                                    cuda_float8);

}  // namespace

Results forward_with_listed_keys(const Args& args, const Tensor& indices, Backend backend) {
  return padded_forward(
      args, [&](const Args& padded) { return launch_forward(CudaScope(args.q), backend, padded, {}, indices); });
}

Gradients backward_with_listed_keys(const BackwardArgs& backward, const Tensor& indices, Backend backend) {
  return padded_backward(backward,
                         [&](const BackwardArgs& padded) { return launch_backward(padded, backend, indices); });
}

TORCH_LIBRARY_FRAGMENT(torchweld, library) {
  library.impl("_accumulate_", c10::DispatchKey::CUDA, TORCH_FN(cuda_accumulate));
}

}  // namespace torchweld::attention
