// Attention on the fused kernels that ship with PyTorch. A call that is full or causal over whole rows is one launch,
// and vendor.h has the ways to run any other. Sinks and the gradient of lse are applied here, around the kernels.
#include "ops/attention/vendor.h"

namespace torchweld::attention {
namespace {

SdpaCall whole_call(const Args& args) {
  SdpaCall call{args.q, args.k, args.v, Tensor(), args.right == 0 && args.q.size(1) > 1, args.scale()};
  if (!args.has_rope()) return call;
  call.q = at::cat({args.q, *args.q_rope}, 3);
  call.k = at::cat({args.k, args.k_rope->expand({-1, -1, args.k.size(2), -1})}, 3);
  return call;
}

// This must not throw on sizes past a limit, since routing asks it.
bool is_one_launch(const Args& args) {
  const int64_t queries = args.q.size(1), keys = args.k.size(1);
  const bool is_whole = !args.is_packed() && !is_given(args.seqused_k) && !is_given(args.leftpad_k);
  const bool is_causal = args.right == 0 && queries == keys;
  return is_whole && !is_given(args.mask) && !has_window(args) &&
         (is_causal || args.right < 0 || args.right >= queries - 1);
}

// A result must own its memory and have the strides that `allocate` gives, which a compiled graph relies on.
Tensor as_allocated(const Tensor& tensor) {
  const bool is_dense = tensor.is_contiguous() && tensor.storage().nbytes() == tensor.nbytes();
  return is_dense ? tensor.view(-1).view(tensor.sizes()) : tensor.clone(at::MemoryFormat::Contiguous);
}

Results vendor_forward(const Args& args) {
  const SdpaCall whole = whole_call(args);
  auto [out, lse] = is_one_launch(args)  ? whole.forward()
                    : suits_varlen(args) ? attend_varlen(args, whole)
                                         : attend_in_strips(args, whole);
  if (is_given(args.sink)) {
    const Tensor with_sink = at::logaddexp(lse, args.sink->to(at::kFloat).unsqueeze(1));
    out.mul_(as_column((lse - with_sink).exp_().masked_fill_(lse.isneginf(), 0)));
    lse = with_sink;
    if (args.is_packed()) {  // The rows past the last sequence have no sink either.
      const Tensor& bounds = *args.cu_seqlens_q;
      lse.masked_fill_(at::arange(args.q.size(1), bounds.options()) >= bounds[-1], kLogOfZero);
    }
  }
  return {as_allocated(out), as_allocated(lse), at::empty({0}, lse.options())};
}

// The kernels take no gradient of lse, which adds itself to the gradient of each of the query's weights. A feature that
// is 1 in every value and 0 in `out` does the same, when its upstream gradient is that of lse.
void append_lse_gradient(const Tensor& grad_lse, Tensor& v, Tensor& out, Tensor& grad_out) {
  const int64_t feature = v.size(3);
  for (Tensor* tensor : {&v, &out, &grad_out}) *tensor = with_features(*tensor, feature + 8);
  v.select(3, feature).fill_(1);
  grad_out.select(3, feature).copy_(grad_lse.transpose(1, 2));
}

Gradients vendor_backward(const BackwardArgs& backward) {
  const Args& args = backward.forward;
  SdpaCall whole = whole_call(args);
  SdpaUpstream upstream{backward.grad_out, backward.out, backward.lse,
                        args.deterministic || at::globalContext().deterministicAlgorithms()};
  if (is_given(backward.grad_lse)) append_lse_gradient(*backward.grad_lse, whole.v, upstream.out, upstream.grad_out);
  const Tensor unreached = backward.lse.isneginf();
  upstream.lse = backward.lse.masked_fill(unreached, kHugeLse);
  const auto [grad_q, grad_k, grad_v] = is_one_launch(args)  ? whole.backward(upstream)
                                        : suits_varlen(args) ? differentiate_varlen(args, whole, upstream)
                                                             : differentiate_in_strips(args, whole, upstream);

  const int64_t main_dim = args.q.size(3);
  const auto finished = [&](const Tensor& gradient) { return as_allocated(gradient.to(args.q.scalar_type())); };
  const auto absent = [&] { return empty_gradient(kAbsent, args.q); };
  Tensor grad_sink = absent();
  if (is_given(args.sink)) {
    const Tensor deltas = at::linalg_vecdot(backward.grad_out.to(at::kFloat), backward.out.to(at::kFloat)).mT();
    if (is_given(backward.grad_lse)) deltas.sub_(*backward.grad_lse);
    grad_sink = backward.sink_gradient(deltas.masked_fill_(unreached, 0)).to(args.sink->scalar_type());
  }
  return {finished(grad_q.slice(3, 0, main_dim)),
          finished(grad_k.slice(3, 0, main_dim)),
          finished(grad_v.slice(3, 0, args.v.size(3))),
          args.has_rope() ? finished(grad_q.slice(3, main_dim)) : absent(),
          args.has_rope() ? finished(grad_k.slice(3, main_dim).sum(2, true)) : absent(),
          grad_sink};
}

const Implementation<Forward, Backward> kVendorKernels(
    {kVendor}, [](const Args& args) { return padded_forward(args, vendor_forward); },
    [](const BackwardArgs& backward) { return padded_backward(backward, vendor_backward); });

}  // namespace

// These are the calls that cuDNN takes on capability 10. Its backward is not deterministic.
bool Args::suits_vendor() const {
  const bool has_cudnn_sizes = v.size(3) <= 128 && (key_dim() <= 128 || (key_dim() == 192 && v.size(3) == 128));
  return is_one_launch(*this) && has_cudnn_sizes && !deterministic;
}

SequenceBounds::SequenceBounds(const Args& args) {
  const int64_t queries = args.q.size(1), keys = args.k.size(1);
  if (args.is_packed()) {
    const auto checked = [&](const Tensor& given, int64_t tokens, std::string_view name) {
      const Tensor rises = given.diff(1, 0, at::zeros({1}, given.options())) >= 0;
      require_all(rises & (given <= tokens) & (given[0] == 0),
                  c10::str(args.op, ": ", name, " must rise from 0 to at most the number of tokens"));
      const Tensor wide = given.to(at::kLong).contiguous();
      return std::tuple(wide.slice(0, 0, -1), wide.slice(0, 1));
    };
    std::tie(q_begin, q_end) = checked(*args.cu_seqlens_q, queries, "cu_seqlens_q");
    std::tie(k_begin, k_end) =
        shares_bounds(args) ? std::tuple(q_begin, q_end) : checked(*args.cu_seqlens_k, keys, "cu_seqlens_k");
    return;
  }
  const auto filled = [&](int64_t value) {
    return at::full({args.q.size(0)}, value, args.q.options().dtype(at::kLong));
  };
  const auto checked = [&](const OptionalTensor& given, int64_t otherwise, std::string_view name) {
    if (!is_given(given)) return filled(otherwise);
    require_all((*given >= 0) & (*given <= keys),
                c10::str(args.op, ": ", name, " must be between 0 and the number of keys"));
    return given->to(at::kLong);
  };
  q_begin = filled(0), q_end = filled(queries);
  k_begin = checked(args.leftpad_k, 0, "leftpad_k"), k_end = checked(args.seqused_k, keys, "seqused_k");
}

}  // namespace torchweld::attention
