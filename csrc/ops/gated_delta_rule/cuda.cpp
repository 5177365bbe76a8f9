// gated_delta_rule on CUDA tensors: workspaces and launches.
#include "ops/common/cuda.h"
#include "kernels/gated_delta_rule/params.h"
#include "kernels/gated_delta_rule/strips.h"
#include "ops/gated_delta_rule/args.h"

namespace torchweld::gated_delta_rule {
namespace {

// For what is read as vectors.
Tensor aligned_or_undefined(const OptionalTensor& tensor) {
  const Tensor contiguous = contiguous_or_undefined(tensor);
  return !contiguous.defined() || is_aligned(contiguous) ? contiguous : contiguous.clone();
}

// The gradients' kernel for channel gates takes a key head for each value head, as all models with such gates have.
Tensor keys_for_kernels(const Args& args, const Tensor& keys, bool backward) {
  const int64_t group = args.v.size(2) / keys.size(2);
  if (!backward || !args.has_channel_gates() || group == 1) return with_aligned_heads(keys);
  return with_aligned_heads(keys.repeat_interleave(group, 2));
}

Sizes sizes_of(const Args& args, const Tensor& keys) {
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
  return {.batch = size(args.q, 0),
          .tokens = size(args.q, 1),
          .key_heads = size(keys, 2),
          .value_heads = size(args.v, 2),
          .key_dim = size(args.q, 3),
          .value_dim = size(args.v, 3),
          .is_packed = is_given(args.cu_seqlens),
          .sequences = static_cast<int>(args.sequences().expect_int()),
          .has_states = args.has_states(),
          .gating = args.gating()};
}

// Owns what the kernels read, where that is not the caller's own tensor.
struct Inputs {
  Tensor q, k, v, g, beta, a_log, gate_bias, initial_state, cu_seqlens, kept;
  Params params;

  Inputs(const CudaScope& cuda, const Args& args, const Tensor& kept_bytes, bool backward)
      : q(keys_for_kernels(args, args.q, backward)),
        k(keys_for_kernels(args, args.k, backward)),
        v(with_aligned_heads(args.v)),
        g(aligned_or_undefined(args.g)),
        beta(args.beta.contiguous()),
        a_log(contiguous_or_undefined(args.a_log)),
        gate_bias(aligned_or_undefined(args.gate_bias)),
        initial_state(aligned_or_undefined(args.initial_state)),
        cu_seqlens(contiguous_or_undefined(args.cu_seqlens)),
        kept(aligned_or_undefined(kept_bytes)),
        params{.gpu = cuda.gpu(),
               .dtype = dtype_of(q),
               .sizes = sizes_of(args, k),
               .entry_tokens = static_cast<int>(q.size(1)),
               .scale = static_cast<float>(args.scale()),
               .normalize = args.qk_l2norm,
               .q = head_tensor(q),
               .k = head_tensor(k),
               .v = head_tensor(v),
               .g = any_floats(g),
               .beta = any_floats(beta),
               .a_log = any_floats(a_log),
               .gate_bias = any_floats(gate_bias),
               .gate_lower_bound = static_cast<float>(args.gate_lower_bound.value_or(0)),
               .cu_seqlens = any_indices(cu_seqlens),
               .initial_state = floats_or_null(initial_state)} {}

  void* kept_or_null() const { return kept.numel() >= wy_chunk_bytes(params.sizes.gating) ? kept.data_ptr() : nullptr; }
};

// Fills in `params.plan`, and gives the workspace that it points into.
Tensor plan_call(Params& params, bool backward, void* kept, const Tensor& like) {
  Tensor scratch;
  std::tie(params.plan, scratch) = plan_in_workspace(
      like, [&](Arena& arena) { return make_plan(params.sizes, backward, params.gpu.num_sms, arena, kept); });
  return scratch;
}

// `results` are those with a row for each token.
void make_tables(const CudaScope& cuda, const Params& params, std::initializer_list<Tensor> results) {
  if (!params.sizes.is_packed) return;
  TableParams tables{params.plan.chunking, params.cu_seqlens, params.sizes.sequences};
  std::ranges::transform(results, tables.results, [&](const Tensor& result) {
    return TableParams::Rows{result.data_ptr(), static_cast<int64_t>(result.nbytes()) / params.sizes.tokens};
  });
  cuda.launch(launch_tables, tables);
}

// Describes a strip as a call of its own. Calls with channel gates are never cut, so their gates need no other stride.
BackwardParams params_of(const Strip& strip, const BackwardParams& whole, const float* checkpoint,
                         float* grad_checkpoint) {
  BackwardParams params = whole;
  const TokenSpan start{strip.entries.begin, strip.tokens.begin};
  params.sizes.batch = strip.entries.size();
  params.sizes.tokens = strip.tokens.size();
  if (!whole.sizes.is_packed) params.sizes.sequences = params.sizes.batch;

  for (HeadTensor* tensor :
       {&params.q, &params.k, &params.v, &params.grad_out, &params.grad_q, &params.grad_k, &params.grad_v}) {
    const int64_t offset = start.batch * tensor->batch_stride + start.first * tensor->token_stride;
    tensor->data = static_cast<uint16_t*>(tensor->data) + offset;
  }
  for (AnyFloats* gates : {&params.g, &params.beta, &params.grad_g, &params.grad_beta})
    gates->data = static_cast<char*>(gates->data) + whole.gate_index(start, 0, 0) * size_of(gates->dtype);

  const bool is_first = strip.tokens.begin == 0, is_last = strip.tokens.end == whole.sizes.tokens;
  params.initial_state = whole.state_in(is_first ? whole.initial_state : checkpoint, start.batch, 0);
  params.grad_initial_state = whole.state_in(is_first ? whole.grad_initial_state : grad_checkpoint, start.batch, 0);
  params.grad_final_state = whole.state_in(is_last ? whole.grad_final_state : grad_checkpoint, start.batch, 0);
  return params;
}

struct Chunked {
  cudaError_t (*forward)(const ForwardParams&, cudaStream_t);
  cudaError_t (*backward)(const BackwardParams&, cudaStream_t);

  template <int kKeyDim, Gating kGating = Gating::kHead>
  static Chunked of(Backend backend) {
    using Ampere = Sm80<kKeyDim, kGating>;
    using Hopper = Sm90<kKeyDim, kGating>;
    if (backend == kSm80) return {Ampere::forward, Ampere::backward};
    return {TORCHWELD_SM90(Hopper::forward), TORCHWELD_SM90(Hopper::backward)};
  }

  static Chunked of(Backend backend, const Sizes& sizes) {
    if (sizes.gating == Gating::kChannel) return of<kChannelKeyDim, Gating::kChannel>(backend);
    const int size = sizes.padded_key_dim();
    return size == 64    ? of<64>(backend)
           : size == 96  ? of<96>(backend)
           : size == 128 ? of<128>(backend)
           : size == 192 ? of<192>(backend)
                         : of<256>(backend);
  }
};

Results cuda_forward(const Args& args, Backend backend) {
  const CudaScope cuda(args.q);
  const auto [out, final_state, kept] = args.allocate();
  const Inputs inputs(cuda, args, kept, false);
  ForwardParams params{inputs.params, head_tensor(out), floats_or_null(final_state)};
  const Tensor scratch = plan_call(params, false, inputs.kept_or_null(), out);
  const Plan& plan = params.plan;
  if (plan.is_kept) {
    const int64_t wy_bytes = wy_chunk_bytes(args.gating()) * plan.chunking.chunks * params.sizes.value_heads;
    TORCH_INTERNAL_ASSERT(kept.numel() == wy_bytes + args.checkpoint_bytes());
    TORCH_INTERNAL_ASSERT((args.checkpoint_bytes() > 0) == (plan.checkpoint != nullptr));
  } else if (args.keeps_chunks) {
    kept.zero_();
  }
  make_tables(cuda, params, {out});
  if (plan.chunking.chunks > 0) cuda.launch(Chunked::of(backend, params.sizes).forward, params);
  if (plan.short_kernel == ShortKernel::kRecurrent) cuda.launch(launch_recurrent, params);
  if (plan.short_kernel == ShortKernel::kPairwise) cuda.launch(launch_pairwise_forward, params);
  return {out, final_state, kept};
}

void sum_gate_parameters(const CudaScope& cuda, const BackwardParams& params, const Tensor& grad_a_log,
                         const Tensor& grad_gate_bias) {
  const Sizes& sizes = params.sizes;
  const int channels = sizes.gating == Gating::kChannel ? sizes.key_dim : 1;
  const int64_t rows = int64_t{sizes.batch} * sizes.tokens, columns = int64_t{sizes.value_heads} * channels;
  const int parts = GateParameterParams::parts_for(rows, sizes.value_heads, channels, params.gpu.num_sms);
  const Tensor partial_sums = at::empty({2, parts, columns}, grad_a_log.options().dtype(at::kFloat));
  cuda.launch(launch_gate_parameters,
              {.g = params.g,
               .grad_g = params.grad_g,
               .gate_bias = params.gate_bias,
               .grad_a_log = any_floats(grad_a_log),
               .grad_gate_bias = params.gate_bias.data ? any_floats(grad_gate_bias) : AnyFloats{},
               .is_bounded = params.gate_lower_bound < 0,
               .rows = rows,
               .heads = sizes.value_heads,
               .channels = channels,
               .parts = parts,
               .partial_sums = floats_or_null(partial_sums)});
}

Gradients cuda_backward(const BackwardArgs& backward, Backend backend) {
  const Args& args = backward.forward;
  const CudaScope cuda(args.q);
  const Gradients gradients = backward.allocate();
  const auto& [grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state, grad_a_log, grad_gate_bias] = gradients;
  const Inputs inputs(cuda, args, backward.kept, true);
  const Tensor grad_out = with_aligned_heads(backward.grad_out);
  const Tensor grad_final_state = contiguous_or_undefined(backward.grad_final_state);
  const bool are_repeated = inputs.k.size(2) != args.k.size(2);
  const Tensor of_queries = are_repeated ? at::empty(inputs.q.sizes(), grad_q.options()) : grad_q;
  const Tensor of_keys = are_repeated ? at::empty_like(of_queries) : grad_k;
  const BackwardParams whole{inputs.params,           head_tensor(grad_out), floats_or_null(grad_final_state),
                             head_tensor(of_queries), head_tensor(of_keys),  head_tensor(grad_v),
                             any_floats(grad_g),      any_floats(grad_beta), floats_or_null(grad_initial_state)};
  const Sizes& sizes = whole.sizes;
  void* const kept = inputs.kept_or_null();
  const float* checkpoint = kept && planning::has_checkpoint(sizes) ? checkpoint_in(kept, sizes) : nullptr;
  const Tensor grad_checkpoint =
      checkpoint ? at::empty_symint(args.state_shape(), grad_out.options().dtype(at::kFloat)) : Tensor();
  for (const Strip& strip : strips_of(sizes, checkpoint != nullptr, whole.gpu.num_sms)) {
    BackwardParams params = params_of(strip, whole, checkpoint, floats_or_null(grad_checkpoint));
    void* const wy = kept ? kept_chunk(kept, sizes, strip.entries.begin, strip.tokens.begin / kChunk) : nullptr;
    const Tensor scratch = plan_call(params, true, wy, grad_out);
    make_tables(cuda, params, {of_queries, of_keys, grad_v, grad_g, grad_beta});
    if (params.plan.chunking.chunks > 0) cuda.launch(Chunked::of(backend, sizes).backward, params);
    if (params.plan.short_kernel == ShortKernel::kPairwise) cuda.launch(launch_pairwise_backward, params);
    cuda.launch(launch_fix_up_gates, params);
  }
  if (is_given(args.a_log)) sum_gate_parameters(cuda, whole, grad_a_log, grad_gate_bias);
  if (are_repeated) {
    grad_q.copy_(of_queries.unflatten(2, {args.k.size(2), -1}).sum(3));
    grad_k.copy_(of_keys.unflatten(2, {args.k.size(2), -1}).sum(3));
  }
  return gradients;
}

const Implementation<Forward, Backward> kCudaKernels({kSm90, kSm80}, cuda_forward, cuda_backward);

}  // namespace

}  // namespace torchweld::gated_delta_rule
