// The gather kernels of sparse_attention, for one key head whose first 512 features are the values.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "kernels/common/host/arena.h"
#include "kernels/common/host/arguments.h"

namespace torchweld::sparse_attention {

// A work tile is one query's 64 heads, as rows.
constexpr int kTileHeads = 64, kTileKeys = 64, kValueDim = 512;

// Even an empty list has a tile.
TORCHWELD_HOST_DEVICE int tiles_of(int keys) { return keys > 0 ? ceil_div(keys, kTileKeys) : 1; }

// What the persistent blocks of a launch share. It starts as zeros.
struct Schedule {
  int taken;     // work tiles
  int position;  // in backward, the tile of its list that the first block takes next
};

// Each query's keys in ascending order, so that blocks that are equally far through their lists share L2.
struct KeyLists {
  int stride;
  int* rows;  // [batch * queries, stride]; -1 fills a list's last tile
  int* counts;
  // Whether each list shares hardly any keys with the one before it. It is null unless the kernel adds atomically to
  // sums that outgrow L2.
  bool* are_scattered;
  Schedule* schedule;
};

struct GatherParams {
  Gpu gpu;
  Dtype dtype;
  int batch, queries, heads, keys, head_dim, slots;
  int key_bytes;  // from one row of kv to the next
  float scale;
  HeadTensor q, kv, out;
  AnyIndices indices;
  AnyFloats sink;
  float* lse;
  KeyLists lists;

  TORCHWELD_HOST_DEVICE int head_tiles() const { return ceil_div(heads, kTileHeads); }
  TORCHWELD_HOST_DEVICE int tiles() const { return batch * queries * head_tiles(); }
};

inline KeyLists make_key_lists(const GatherParams& params, bool adds_atomically, Arena& arena) {
  constexpr int kKeysInL2 = 10240;  // L2 holds this many keys together with the float32 sums of their gradients.
  const int stride = tiles_of(std::min(params.slots, params.keys)) * kTileKeys;
  const int64_t lists = int64_t{params.batch} * params.queries;
  return {stride, arena.take<int>(lists * stride), arena.take<int>(lists),
          adds_atomically && params.keys > kKeysInL2 ? arena.take<bool>(lists) : nullptr, arena.take<Schedule>(1)};
}

struct GatherBackwardParams : GatherParams {
  HeadTensor grad_out, grad_q;
  const float* grad_lse;
  float* sink_terms;  // [batch * queries, heads]
  // The gradient of kv. Each 16 features are in the order of a quad's accumulators.
  float* sums;
  void* grad_kv;
  Range strip;  // of work tiles
  // In deterministic mode, [strip's tiles, lists.stride, head_dim]. It takes the terms that are otherwise added
  // atomically.
  float* terms;
};

cudaError_t launch_sort_lists(const GatherParams& params, cudaStream_t stream);
cudaError_t launch_gather_forward(const GatherParams& params, cudaStream_t stream);
cudaError_t launch_gather_backward(const GatherBackwardParams& params, cudaStream_t stream);
cudaError_t launch_add_terms(const GatherBackwardParams& params, cudaStream_t stream);
cudaError_t launch_round_sums(const GatherBackwardParams& params, cudaStream_t stream);

}  // namespace torchweld::sparse_attention
