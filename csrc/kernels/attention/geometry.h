// Which queries see which keys. Every backend works from these definitions.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/common/host/arguments.h"
#include "kernels/common/host/integer.h"

namespace torchweld::attention {

// The largest head size of the main kernels. Those in sm90/large_head take larger ones.
constexpr int kMaxHeadDim = 256;

// A query at key position p sees keys p - left to p + right.
struct Band {
  static constexpr int kOpen = 1 << 29;  // no sequence is longer
  int left, right;
  bool shift;  // near either end, slide the band inward instead of cutting it
};

// Queries and the keys that they may see. Its tokens lie `Geometry::dilation` apart, from the first.
struct Sequence {
  int batch, q_first, q_length, k_first, k_length;

  TORCHWELD_HOST_DEVICE TokenSpan queries() const { return {batch, q_first, q_length}; }
  TORCHWELD_HOST_DEVICE TokenSpan keys() const { return {batch, k_first, k_length}; }
  // Padding rows, which lie past the last sequence of a varlen batch. Not even a sink reaches them.
  TORCHWELD_HOST_DEVICE bool is_spare() const { return k_first < 0; }
};

// The band within one sequence. Both ends of either range never decrease as the index grows.
class Mask {
 public:
  TORCHWELD_HOST_DEVICE Mask(const Band& band, const Sequence& sequence)
      : band_(band), queries_(sequence.q_length), keys_(sequence.k_length) {}

  TORCHWELD_HOST_DEVICE Range keys_of(int query) const {
    int center = query + keys_ - queries_;
    if (band_.shift) center = std::max(band_.left, std::min(center, keys_ - 1 - band_.right));
    return {std::max(0, center - band_.left), std::min(keys_, center + band_.right + 1)};
  }

  TORCHWELD_HOST_DEVICE Range queries_of(int key) const {
    if (key >= keys_) return {queries_, queries_};
    const int center = key + queries_ - keys_, reach = band_.left + band_.right;
    return {band_.shift && key <= reach ? 0 : std::max(0, center - band_.right),
            band_.shift && key >= keys_ - 1 - reach ? queries_ : std::min(queries_, center + band_.left + 1)};
  }

  // For the `count` queries from `first`, of which at least that one exists.
  TORCHWELD_HOST_DEVICE Range keys_of_any(int first, int count) const {
    return {keys_of(first).begin, keys_of(std::min(first + count, queries_) - 1).end};
  }
  TORCHWELD_HOST_DEVICE Range keys_of_all(int first, int count) const {
    return {keys_of(std::min(first + count, queries_) - 1).begin, keys_of(first).end};
  }

  // For the `count` keys from `first`. No query sees all of them if some lie past the end.
  TORCHWELD_HOST_DEVICE Range queries_of_any(int first, int count) const {
    return {queries_of(first).begin, queries_of(std::min(first + count, keys_) - 1).end};
  }
  TORCHWELD_HOST_DEVICE Range queries_of_all(int first, int count) const {
    return {queries_of(first + count - 1).begin, queries_of(first).end};
  }

 private:
  Band band_;
  int queries_, keys_;
};

// How the tensors' tokens divide into sequences.
struct Geometry {
  int batch, q_tokens, k_tokens;
  Band band;
  int dilation;          // each residue of the position is a sequence of its own
  int packed_sequences;  // -1 unless the batch is varlen
  AnyIndices cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k;

  TORCHWELD_HOST_DEVICE bool is_packed() const { return packed_sequences >= 0; }
  TORCHWELD_HOST_DEVICE int sequences() const { return is_packed() ? packed_sequences : batch * dilation; }

  // Whether each batch entry is one whole sequence, with no key that goes unseen.
  TORCHWELD_HOST_DEVICE bool is_uniform() const {
    return !is_packed() && dilation == 1 && !seqused_k.data && !leftpad_k.data && k_tokens - q_tokens <= band.left;
  }

  // The entries cover each query and each key once. First come the sequences, without the keys that no query sees.
  // Those keys and the padding rows follow as sequences with no queries or no keys, so the main kernels write zeros for
  // them, and a NaN there reaches no result.
  TORCHWELD_HOST_DEVICE int entries() const { return 3 * sequences() + 2; }

  // `read(indices, position)` gives a value of an index tensor, and `require(holds, what)` must not return on failure.
  template <class Read, class Require>
  TORCHWELD_HOST_DEVICE Sequence entry(int index, const Read& read, const Require& require) const {
    const auto part = [&](const AnyIndices& bounds, int position, int tokens) {
      const int64_t begin = read(bounds, position),
                    end = position < packed_sequences ? read(bounds, position + 1) : tokens;
      require(begin >= 0 && begin <= end && end <= tokens && (position > 0 || begin == 0), Fault::kPacking);
      return Range{static_cast<int>(begin), static_cast<int>(end)};
    };
    const int count = sequences();
    if (index >= 3 * count) {
      if (!is_packed()) return {};
      const Range queries = part(cu_seqlens_q, count, q_tokens), keys = part(cu_seqlens_k, count, k_tokens);
      return index == 3 * count ? Sequence{0, queries.begin, queries.size(), -1, 0}
                                : Sequence{0, 0, 0, keys.begin, keys.size()};
    }

    const int which = index % count, kind = index / count;
    if (dilation > 1) {
      const int residue = which % dilation, length = ceil_div(q_tokens - residue, dilation);
      return kind == 0 ? Sequence{which / dilation, residue, length, residue, length} : Sequence{};
    }
    const int batch_index = is_packed() ? 0 : which;
    const Range queries = is_packed() ? part(cu_seqlens_q, which, q_tokens) : Range{0, q_tokens};
    const Range keys = is_packed() ? part(cu_seqlens_k, which, k_tokens) : Range{0, k_tokens};
    const int64_t used = seqused_k.data ? read(seqused_k, which) : keys.end;
    const int64_t padding = leftpad_k.data ? read(leftpad_k, which) : 0;
    require(used >= 0 && used <= k_tokens, Fault::kUsedKeys);
    require(padding >= 0 && padding <= k_tokens, Fault::kLeftPadding);
    const int end = static_cast<int>(used);
    const int begin =
        std::min(end, std::max({keys.begin, static_cast<int>(padding), end - queries.size() - band.left}));
    if (kind == 0) return {batch_index, queries.begin, queries.size(), begin, end - begin};
    return kind == 1 ? Sequence{batch_index, 0, 0, keys.begin, begin - keys.begin}
                     : Sequence{batch_index, 0, 0, end, keys.end - end};
  }

  enum class Fault { kPacking, kUsedKeys, kLeftPadding };
};

}  // namespace torchweld::attention
