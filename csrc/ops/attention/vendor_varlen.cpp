// Packed, padded and windowed attention on the memory-efficient kernel's variable-length mode.
//
// That kernel sizes its lse and its workspace by the number of sequences times the longest, which the host does not
// know. But the n-th longest sequence has at most 1/n of the tokens. The sequences are therefore sorted on the device,
// and each launch takes four times as many as the one before, with a quarter of its bound on their length.
#include "kernels/common/host/integer.h"
#include "ops/attention/vendor.h"

namespace torchweld::attention {
namespace {

// The queries or the keys that take part, gathered into one row in the sequences' sorted order.
struct GatheredTokens {
  Tensor bounds;            // These are int32, and there is one more than there are sequences.
  Tensor sequence, offset;  // For each place in the row, these give its sequence and its position there.
  Tensor sources, places;   // These map each place to its token, and each token to its place.
  Tensor is_left_out;       // This marks the tokens that have no place.

  GatheredTokens(const Tensor& firsts, const Tensor& lengths, int64_t tokens) {
    const Tensor ends = lengths.cumsum(0), place = at::arange(tokens, ends.options());
    bounds = at::constant_pad_nd(ends, {1, 0}).to(at::kInt);
    sequence = at::searchsorted(ends, place, false, /*right=*/true).clamp_max_(ends.size(0) - 1);
    offset = place - bounds.take(sequence);
    sources = (firsts.take(sequence) + offset).masked_fill_(place >= ends[-1], tokens);
    places = at::full({tokens + 1}, -1, ends.options()).scatter_(0, sources, place).narrow(0, 0, tokens);
    is_left_out = places < 0;
    sources.clamp_max_(tokens - 1), places.clamp_min_(0);
  }

  // These go between [batch, tokens, ...] and [1, batch * tokens, ...].
  Tensor gather(const Tensor& tensor) const { return tensor.flatten(0, 1).index_select(0, sources).unsqueeze(0); }
  Tensor scatter(const Tensor& row, int64_t batch, double otherwise = 0) const {
    const Tensor tokens = row[0].index_select(0, places);
    tokens.flatten(1).masked_fill_(is_left_out.unsqueeze(1), otherwise);
    return tokens.unflatten(0, {batch, -1});
  }

  // Takes into `merged` what a launch wrote for the sequences from `first` on. Later launches replace what it did not.
  void merge(Tensor& merged, const Tensor& launched, int64_t first) const {
    c10::DimVector shape(launched.dim(), 1);
    shape[1] = -1;
    merged = first == 0 ? launched : at::where((sequence >= first).view(shape), launched, merged);
  }
};

struct VarlenBatch {
  GatheredTokens queries, keys;
  std::vector<std::pair<int64_t, VarlenCall>> launches;  // Each comes with the number of its first sequence.
};

// Gives the queries and the keys that take part. Each step here is a launch, which small heads do not hide.
std::pair<GatheredTokens, GatheredTokens> gather_tokens(const Args& args) {
  const int64_t batch = args.q.size(0), queries = args.q.size(1), keys = args.k.size(1);
  auto [q_begin, q_end, k_begin, k_end] = SequenceBounds(args);
  Tensor q_length = q_end - q_begin;
  if (shares_bounds(args)) {
    const auto [lengths, order] = q_length.sort(/*stable=*/true, 0, /*descending=*/true);
    const GatheredTokens tokens(q_begin.take(order), lengths, queries);
    return {tokens, tokens};
  }

  // The queries that see no key are the first of their sequence. They are left out, as are keys without queries.
  Tensor k_length = (k_end - k_begin).clamp_min_(0);
  q_length = args.right == 0 ? at::minimum(q_length, k_length) : q_length * (k_length > 0);
  k_length = k_length * (q_length > 0);
  q_begin = q_end - q_length, k_begin = k_end - k_length;
  if (args.is_packed()) {
    const Tensor order = q_length.argsort(/*stable=*/true, 0, /*descending=*/true);
    for (Tensor* each : {&q_begin, &q_length, &k_begin, &k_length}) *each = each->take(order);
  } else {
    const Tensor entry = at::arange(batch, q_begin.options());
    q_begin.add_(entry, queries), k_begin.add_(entry, keys);
  }
  return {{q_begin, q_length, batch * queries}, {k_begin, k_length, batch * keys}};
}

VarlenBatch gather_batch(const Args& args, const SdpaCall& whole) {
  constexpr int64_t kMostSequences = 65535, kKeysPerSplit = 64;
  const int64_t batch = args.q.size(0), queries = args.q.size(1), keys = args.k.size(1);
  const auto [gathered_queries, gathered_keys] = gather_tokens(args);
  VarlenBatch gathered{gathered_queries, gathered_keys};
  const auto of_keys = [&](const Tensor& x) { return with_repeated_heads(gathered.keys.gather(x), args.q.size(2)); };
  const Tensor q = gathered.queries.gather(whole.q), k = of_keys(whole.k), v = of_keys(whole.v);
  const int64_t sequences = std::min(gathered.queries.bounds.size(0) - 1, batch * queries);
  for (int64_t first = 0, count; first < sequences; first += count) {
    const int64_t longer = args.is_packed() ? first + 1 : 1;
    count = std::min({sequences - first, args.is_packed() ? 4 * longer : batch, kMostSequences});
    gathered.launches.emplace_back(
        first, VarlenCall{q, k, v, gathered.queries.bounds.narrow(0, first, count + 1),
                          gathered.keys.bounds.narrow(0, first, count + 1), queries / longer,
                          ceil_div(keys, longer * kKeysPerSplit), /*is_causal=*/args.right == 0,
                          has_window(args) ? std::optional(args.left + 1) : std::nullopt, whole.scale});
  }
  return gathered;
}

}  // namespace

bool suits_varlen(const Args& args) {
  // A padded call that is not causal has little to skip, and is quicker with a bias on its keys.
  const bool suits_band = args.right == 0 || (args.is_packed() && args.left < 0 && args.right < 0);
  // The kernel's backward places a window wrongly in a sequence that has more keys than queries.
  const bool has_no_more_keys = args.is_packed() ? shares_bounds(args) : args.k.size(1) <= args.q.size(1);
  if (has_window(args) && !has_no_more_keys) return false;
  const bool has_sequences = !args.is_packed() || args.cu_seqlens_q->size(0) > 1;
  const bool fits_int32 = args.q.size(0) * std::max(args.q.size(1), args.k.size(1)) <= Band::kOpen;
  return args.q.is_cuda() && !is_given(args.mask) && suits_band && has_sequences && fits_int32;
}

OutAndLse attend_varlen(const Args& args, const SdpaCall& whole) {
  const auto [queries, keys, launches] = gather_batch(args, whole);
  Tensor out, lse;
  for (const auto& [first, call] : launches) {
    const auto [launch_out, launch_lse] = call.forward();
    const Tensor row = (queries.sequence - first).clamp_(0, launch_lse.size(0) - 1) * launch_lse.size(2) +
                       queries.offset.clamp(0, call.max_queries - 1);
    queries.merge(out, launch_out, first);
    queries.merge(lse, launch_lse.mT().flatten(0, 1).index_select(0, row).unsqueeze(0), first);
  }
  return {queries.scatter(out, args.q.size(0)), queries.scatter(lse, args.q.size(0), kLogOfZero).mT()};
}

QkvGradients differentiate_varlen(const Args& args, const SdpaCall& whole, const SdpaUpstream& upstream) {
  const auto [queries, keys, launches] = gather_batch(args, whole);
  SdpaUpstream gathered{queries.gather(upstream.grad_out), queries.gather(upstream.out), Tensor(),
                        upstream.deterministic};
  const Tensor lse = queries.gather(upstream.lse.mT())[0];
  Tensor grad_q, grad_k, grad_v;
  for (const auto& [first, call] : launches) {
    const Tensor bounds = call.cu_q.unsqueeze(1);
    const Tensor place = bounds.slice(0, 0, -1) + at::arange(round_up(call.max_queries, 32), queries.offset.options());
    gathered.lse = lse.index({place.clamp_max(lse.size(0) - 1)})
                       .masked_fill_((place >= bounds.slice(0, 1)).unsqueeze(2), kHugeLse)
                       .mT()
                       .clone(at::MemoryFormat::Contiguous);
    const auto [launch_q, launch_k, launch_v] = call.backward(gathered);
    queries.merge(grad_q, launch_q, first);
    keys.merge(grad_k, with_summed_heads(launch_k, args.k.size(2)), first);
    keys.merge(grad_v, with_summed_heads(launch_v, args.k.size(2)), first);
  }
  const int64_t batch = args.q.size(0);
  return {queries.scatter(grad_q, batch), keys.scatter(grad_k, batch), keys.scatter(grad_v, batch)};
}

}  // namespace torchweld::attention
