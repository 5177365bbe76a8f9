// sparse_attention on CUDA tensors: the gather kernels' workspace and launches, and the choice of the masked ones.
#include "ops/common/cuda.h"
#include "kernels/common/rowwise/column_sums.h"
#include "kernels/sparse_attention/params.h"
#include "ops/sparse_attention/masked.h"

namespace torchweld::sparse_attention {
namespace {

// What both directions start with. It sorts the indices, and keeps the tensors that `params` points into.
struct Gather {
  Gather(const Args& args, const Tensor& out, const Tensor& lse, bool adds_atomically)
      : cuda(args.q),
        q(with_aligned_heads(args.q)),
        kv(with_aligned_heads(args.kv.stride(1) < (1 << 30) ? args.kv : args.kv.contiguous())),
        sink(contiguous_or_undefined(args.sink)) {
    const Tensor indices = args.indices.contiguous();
    const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
    params = {.gpu = cuda.gpu(),
              .dtype = dtype_of(q),
              .batch = size(q, 0),
              .queries = size(q, 1),
              .heads = size(q, 2),
              .keys = size(kv, 1),
              .head_dim = size(q, 3),
              .slots = size(indices, -1),
              .key_bytes = static_cast<int>(2 * head_tensor(kv).token_stride),
              .scale = static_cast<float>(args.scale),
              .q = head_tensor(q),
              .kv = head_tensor(kv),
              .out = head_tensor(out),
              .indices = any_indices(indices),
              .sink = any_floats(sink),
              .lse = floats_or_null(lse)};
    std::tie(params.lists, lists) =
        plan_in_workspace(q, [&](Arena& arena) { return make_key_lists(params, adds_atomically, arena); });
    cuda.launch(TORCHWELD_SM90(launch_sort_lists), params);
  }

  CudaScope cuda;
  Tensor q, kv, sink, lists;
  GatherParams params;
};

Results gather_forward(const Args& args) {
  const auto [out, lse] = args.allocate();
  const Gather gather(args, out, lse, /*adds_atomically=*/false);
  gather.cuda.launch(TORCHWELD_SM90(launch_gather_forward), gather.params);
  return {out, lse};
}

// Each strip of work tiles stores its terms of the gradient of kv, and a second kernel adds them in order.
void launch_in_strips(const Gather& gather, GatherBackwardParams params) {
  constexpr int64_t kTermBytes = int64_t{1} << 30;
  const int64_t tile_bytes = int64_t{4} * params.lists.stride * params.head_dim;
  const int64_t most = kTermBytes / tile_bytes, wave = params.gpu.num_sms;
  const int64_t in_whole_waves = most < wave ? most : most / wave * wave;
  const int strip = static_cast<int>(std::clamp<int64_t>(in_whole_waves, 1, params.tiles()));
  const Tensor terms = workspace(strip * tile_bytes, gather.q);
  params.terms = static_cast<float*>(terms.data_ptr());
  for (int first = 0; first < params.tiles(); first += strip) {
    params.strip = {first, std::min(first + strip, params.tiles())};
    gather.cuda.launch(TORCHWELD_SM90(launch_gather_backward), params);
    gather.cuda.launch(TORCHWELD_SM90(launch_add_terms), params);
  }
}

Gradients gather_backward(const BackwardArgs& backward) {
  const Args& args = backward.forward;
  const auto [grad_q, grad_kv, grad_v, grad_sink] = backward.allocate();
  const Tensor out = with_aligned_heads(backward.out), grad_out = with_aligned_heads(backward.grad_out);
  const Tensor lse = backward.lse.contiguous(), grad_lse = contiguous_or_undefined(backward.grad_lse);
  const Gather gather(args, out, lse, /*adds_atomically=*/!args.deterministic);
  const int queries = gather.params.batch * gather.params.queries, heads = gather.params.heads;
  const Tensor sums = at::zeros(args.kv.sizes(), lse.options());
  const Tensor sink_terms = is_given(args.sink) ? at::empty({queries, heads}, lse.options()) : Tensor();

  GatherBackwardParams params{gather.params};
  params.grad_out = head_tensor(grad_out);
  params.grad_q = head_tensor(grad_q);
  params.grad_lse = floats_or_null(grad_lse);
  params.sink_terms = floats_or_null(sink_terms);
  params.sums = floats_or_null(sums);
  params.grad_kv = grad_kv.data_ptr();
  params.strip = {0, params.tiles()};
  if (args.deterministic) {
    launch_in_strips(gather, params);
  } else {
    gather.cuda.launch(TORCHWELD_SM90(launch_gather_backward), params);
  }
  gather.cuda.launch(TORCHWELD_SM90(launch_round_sums), params);
  gather.cuda.launch(launch_column_sums, ColumnSumsBatch{{{params.sink_terms, queries, heads, any_floats(grad_sink)}}});
  return {grad_q, grad_kv, grad_v, grad_sink};
}

const Implementation<Forward, Backward> kCudaKernels(
    {kSm90, kSm80},
    [](const Args& args, Backend backend) {
      return args.is_gathered() ? gather_forward(args) : masked_forward(args, backend);
    },
    [](const BackwardArgs& backward, Backend backend) {
      return backward.forward.is_gathered() ? gather_backward(backward) : masked_backward(backward, backend);
    });

}  // namespace

}  // namespace torchweld::sparse_attention
