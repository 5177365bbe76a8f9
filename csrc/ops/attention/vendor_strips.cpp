// Attention with any pattern on PyTorch's kernels. It runs on strips of queries, each with a mask over the keys that it
// can reach. Memory therefore grows linearly with length, and work with the width of a window.
#include "ops/attention/vendor.h"

namespace torchweld::attention {
namespace {

// Each query sees the keys from `begin` up to `end`, before the mask is applied. Tensors are [batch, queries or 1], and
// are undefined if every query sees every key.
struct KeyBounds {
  Tensor begin, end;
};

// This is `Geometry::entry` and `Mask::keys_of`, computed on the device.
KeyBounds key_bounds(const Args& args) {
  const bool has_band = args.left >= 0 || args.right >= 0;
  if (!has_band && !args.is_packed() && !is_given(args.seqused_k) && !is_given(args.leftpad_k)) return {};
  const SequenceBounds sequences(args);
  const Tensor query = at::arange(args.q.size(1), sequences.q_end.options()).unsqueeze(0);
  const Tensor sequence = args.is_packed() ? at::searchsorted(sequences.q_end, query, false, /*right=*/true) : Tensor();
  // The rows past the last packed sequence get one more, which has no keys.
  const auto of_query = [&](const Tensor& bound) {
    return args.is_packed() ? at::constant_pad_nd(bound, {0, 1}).take(sequence) : bound.unsqueeze(1);
  };
  const Tensor begin = of_query(sequences.k_begin), end = of_query(sequences.k_end);
  if (!has_band) return {begin, end};
  const Band band = args.geometry().band;
  const Tensor position = query + end - of_query(sequences.q_end);
  return {at::maximum(begin, position - band.left), at::minimum(end, position + (band.right + 1))};
}

struct Strip {
  Range queries, keys;
};

// Cuts the queries into strips, and gives those that may see a key. On a GPU the host does not know where packed
// sequences lie, so a strip visits all keys, or its whole band if queries and keys share their bounds.
std::vector<Strip> find_strips(const Args& args) {
  const Geometry geometry = args.geometry();
  const int queries = geometry.q_tokens, keys = geometry.k_tokens;
  const bool knows_sequences = args.is_packed() && args.q.is_cpu();
  const auto sequences =
      knows_sequences ? args.read_sequences(geometry) : std::vector{Sequence{0, 0, queries, 0, keys}};
  Band band = geometry.band;
  if (args.is_packed() && !knows_sequences && !shares_bounds(args)) band.left = band.right = Band::kOpen;
  if (is_given(args.seqused_k)) band.left = Band::kOpen;  // A shorter row moves the band towards the first key.

  // A strip must fill a GPU, but a longer one has more masked pairs. The CPU needs no more than a few tiles.
  constexpr int kCpuQueries = 128, kGpuQueries = 2048, kGpuPairs = 1 << 26;
  const bool is_open = band.left == Band::kOpen && band.right == Band::kOpen;
  const int length = args.q.is_cpu() ? kCpuQueries : std::max(kGpuQueries, is_open ? kGpuPairs / keys : 0);
  std::vector<Strip> strips;
  for (const Sequence& sequence : sequences) {
    const int end = sequence.q_first + sequence.q_length;
    for (int first = sequence.q_first, last; first < end; first = last) {
      last = std::min(end, (first / length + 1) * length);
      const Range reach = Mask(band, sequence).keys_of_any(first - sequence.q_first, last - first);
      if (reach.size() <= 0) continue;
      const Strip piece{{first, last}, {sequence.k_first + reach.begin, sequence.k_first + reach.end}};
      if (strips.empty() || strips.back().queries.begin / length != first / length) strips.push_back(piece);
      strips.back().queries.end = piece.queries.end, strips.back().keys.end = piece.keys.end;
    }
  }
  return strips;
}

bool is_whole(const std::vector<Strip>& strips, const Args& args) {
  return strips.size() == 1 && strips[0].queries.size() == args.q.size(1) && strips[0].keys.size() == args.k.size(1);
}

Tensor tokens_in(const Range& range, const Tensor& tensor) { return tensor.narrow(1, range.begin, range.size()); }
Tensor rows_in(const Range& range, const Tensor& tensor) { return tensor.narrow(2, range.begin, range.size()); }

// The result is [batch, 1, tokens].
Tensor finite_tokens(const Tensor& tensor) { return tensor.isfinite().flatten(2).all(2).unsqueeze(1); }

// `used` is [batch or 1, heads or 1, tokens or 1].
Tensor cleared_unless(const Tensor& used, const Tensor& tensor) { return at::where(as_column(used), tensor, 0); }

// A bias of -inf does not stop a NaN, so the kernel gets zeros for the tokens that are unused. A packed strip holds
// several sequences. There it also gets zeros for tokens that are not finite, and what depends on them is set to NaN.
class StripCall {
 public:
  StripCall(const Args& args, const SdpaCall& whole, const KeyBounds& bounds, const Strip& strip)
      : call_{tokens_in(strip.queries, whole.q),
              tokens_in(strip.keys, whole.k),
              tokens_in(strip.keys, whole.v),
              pairs_to_keep(args, bounds, strip),
              /*is_causal=*/false,
              whole.scale},
        sees_keys_(call_.keep.any(3)) {
    Tensor used_keys = seen_keys(call_.keep);
    if (args.is_packed()) {
      const Tensor finite_queries = finite_tokens(call_.q),
                   finite_keys = finite_tokens(call_.k) & finite_tokens(call_.v);
      sees_nan_ = (call_.keep & ~finite_keys.unsqueeze(2)).any(3) | (sees_keys_ & ~finite_queries);
      used_keys = used_keys & finite_keys;
    }
    call_.k = cleared_unless(used_keys, call_.k), call_.v = cleared_unless(used_keys, call_.v);
  }

  OutAndLse forward() const {
    const auto [out, lse] = call_.forward();
    const Tensor sees_none = ~sees_keys_;
    out.masked_fill_(as_column(sees_none), 0), lse.masked_fill_(sees_none, kLogOfZero);
    if (sees_nan_.defined()) out.masked_fill_(as_column(sees_nan_), NAN), lse.masked_fill_(sees_nan_, NAN);
    return {out, lse};
  }

  QkvGradients backward(SdpaUpstream upstream) const {
    Tensor is_used = sees_keys_, is_broken;
    if (sees_nan_.defined()) {
      is_broken = is_used & (sees_nan_ | ~(upstream.lse.isfinite() & finite_tokens(upstream.grad_out)).all(1, true));
      is_used = is_used & ~is_broken;
      upstream.out = cleared_unless(is_used, upstream.out),
      upstream.lse = upstream.lse.masked_fill(is_broken, kHugeLse);
    }
    SdpaCall call = call_;
    call.q = cleared_unless(is_used, call.q), upstream.grad_out = cleared_unless(is_used, upstream.grad_out);
    const auto [grad_q, grad_k, grad_v] = call.backward(upstream);
    if (is_broken.defined()) {
      const Tensor broken_keys = as_column(seen_keys(call.keep & is_broken.unsqueeze(3)));
      grad_q.masked_fill_(as_column(is_broken), NAN);
      grad_k.masked_fill_(broken_keys, NAN), grad_v.masked_fill_(broken_keys, NAN);
    }
    return {grad_q, grad_k, grad_v};
  }

 private:
  static Tensor pairs_to_keep(const Args& args, const KeyBounds& bounds, const Strip& strip) {
    const Tensor mask = is_given(args.mask)
                            ? rows_in(strip.queries, *args.mask).narrow(3, strip.keys.begin, strip.keys.size())
                            : Tensor();
    if (!bounds.begin.defined()) return mask;
    const Tensor key = at::arange(strip.keys.begin, strip.keys.end, bounds.begin.options());
    const auto of_queries = [&](const Tensor& bound) {
      return (bound.size(1) == 1 ? bound : tokens_in(strip.queries, bound)).unsqueeze(2);
    };
    const Tensor within = ((key >= of_queries(bounds.begin)) & (key < of_queries(bounds.end))).unsqueeze(1);
    return mask.defined() ? within & mask : within;
  }

  // The result is [batch or 1, key heads or 1, keys].
  Tensor seen_keys(const Tensor& pairs) const {
    const Tensor seen = pairs.any(2);
    return seen.size(1) > 1 ? seen.unflatten(1, {call_.k.size(2), -1}).any(2) : seen;
  }

  SdpaCall call_;
  Tensor sees_keys_, sees_nan_;  // These are [batch or 1, heads or 1, queries or 1].
};

}  // namespace

OutAndLse attend_in_strips(const Args& args, const SdpaCall& whole) {
  const KeyBounds bounds = key_bounds(args);
  const std::vector<Strip> strips = find_strips(args);
  if (is_whole(strips, args)) return StripCall(args, whole, bounds, strips[0]).forward();
  const auto [out, lse, no_max_logit] = args.allocate();
  out.zero_(), lse.fill_(kLogOfZero);
  for (const Strip& strip : strips) {
    const auto [strip_out, strip_lse] = StripCall(args, whole, bounds, strip).forward();
    tokens_in(strip.queries, out).copy_(strip_out), rows_in(strip.queries, lse).copy_(strip_lse);
  }
  return {out, lse};
}

QkvGradients differentiate_in_strips(const Args& args, const SdpaCall& whole, const SdpaUpstream& upstream) {
  const KeyBounds bounds = key_bounds(args);
  const std::vector<Strip> strips = find_strips(args);
  if (is_whole(strips, args)) return StripCall(args, whole, bounds, strips[0]).backward(upstream);
  const auto sums_for = [](const Tensor& x) { return at::zeros(x.sizes(), x.options().dtype(at::kFloat)); };
  const Tensor grad_q = at::zeros(whole.q.sizes(), whole.q.options()), grad_k = sums_for(whole.k),
               grad_v = sums_for(whole.v);
  for (const Strip& strip : strips) {
    const auto [strip_q, strip_k, strip_v] =
        StripCall(args, whole, bounds, strip)
            .backward({tokens_in(strip.queries, upstream.grad_out), tokens_in(strip.queries, upstream.out),
                       rows_in(strip.queries, upstream.lse), upstream.deterministic});
    tokens_in(strip.queries, grad_q).copy_(strip_q);
    tokens_in(strip.keys, grad_k).add_(strip_k), tokens_in(strip.keys, grad_v).add_(strip_v);
  }
  return {grad_q, grad_k, grad_v};
}

}  // namespace torchweld::attention
