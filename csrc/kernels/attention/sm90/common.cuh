// What the Hopper forward and backward share: tensor maps, and the queue that feeds a persistent block.
#pragma once

#include "kernels/attention/launch.cuh"
#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"

namespace torchweld::attention {

using namespace sm90;

constexpr int kSchedulerWarp = kWarpgroupWarps - 1;  // of the producer warpgroup

struct SplitMap {
  TensorMap main, rope;
};

struct Maps {
  SplitMap q, k;
  TensorMap v, grad_out;
};

cudaError_t make_maps(Maps& maps, const Params& params, const Box& query_box, const Box& key_box, const Box& value_box,
                      int numbers_in_element = 1);

// Called by the producer thread while it waits for its first item.
__device__ __forceinline__ void prefetch_descriptors(const Maps& maps) {
  prefetch_descriptor(maps.q.main);
  prefetch_descriptor(maps.k.main);
  prefetch_descriptor(maps.v);
}

// Sets a row of a tile to zeros. A GEMM may read it after a proxy fence and a barrier.
template <class AnyTile>
__device__ __forceinline__ void clear_row(AnyTile& tile, int row) {
#pragma unroll 8
  for (int column = 0; column < AnyTile::kColumns; column += 8) tile.vectors[AnyTile::offset(row, column) / 16] = {};
}

// Loads q or k one swizzle atom at a time, each from the tensor that holds it. An element of the tile is `kNumbers`
// features.
class SplitView {
 public:
  __device__ __forceinline__ SplitView(const SplitMap& map, const TokenSpan& span)
      : main_(map.main, span), rope_(map.rope, span) {}

  template <int kNumbers = 1, class AnyTile>
  __device__ __forceinline__ void load(const Sizes& sizes, AnyTile& tile, int token, int head, int rope_head,
                                       Barrier& barrier) const {
#pragma unroll 1
    for (int atom = 0; atom < AnyTile::kAtoms; ++atom) {
      const int feature = atom * AnyTile::kAtomColumns;
      if (feature * kNumbers < sizes.main_dim || sizes.main_dim == sizes.key_dim) {
        main_.load_box(tile.atom(atom).address(), token, head, feature, barrier);
      } else {
        rope_.load_box(tile.atom(atom).address(), token, rope_head, feature - sizes.main_dim / kNumbers, barrier);
      }
    }
  }

 private:
  TmaView main_, rope_;
};

// The scheduler warp fetches items from the tile scheduler, and the other warps read them here. An `Item` starts with
// its WorkTile.
//
// Decoding an item takes microseconds, so the producer thread requests the next one at its last step. If it were
// fetched any earlier, an item might not go to the block that is really free first.
template <class Item>
struct WorkQueue {
  Item items[2];
  Pipeline<2> pipeline;
  Barrier requested;

  // The producer thread reads the queue too.
  __device__ __forceinline__ void init(int reading_warps) {
    pipeline.init(reading_warps, 0, 1);
    requested.init(1);
  }

  // One lane calls `fetch_next(iteration)`, and `describe(item, work)` to fill the item. Then all call `prepare(item)`.
  template <class FetchNext, class Describe, class Prepare>
  __device__ __forceinline__ void run_scheduler(const Geometry& geometry, const TileScheduler& scheduler,
                                                int adjacent_tiles, const FetchNext& fetch_next,
                                                const Describe& describe, const Prepare& prepare) {
    for (uint32_t iteration = 0;; requested.wait(iteration++)) {
      Item& item = items[pipeline.stage(iteration)];
      __syncwarp();
      if (elect_one()) {
        const WorkTile work = scheduler.at(geometry, fetch_next(iteration), adjacent_tiles);
        Barrier& published = pipeline.acquire(iteration);
        item.work.entry = -1;
        if (work.entry >= 0) describe(item, work);
        published.arrive();
      }
      __syncwarp();
      if (item.work.entry < 0) return;
      prepare(item);
    }
  }

  // The item stays valid while `use(item)` runs. The whole warp must call, or else the producer thread `kAlone`.
  template <bool kAlone = false, class Use>
  __device__ __forceinline__ void for_each_item(const Use& use) {
    for (uint32_t iteration = 0;; ++iteration) {
      const Item& item = items[pipeline.wait(iteration)];
      if ((kAlone ? item.work.entry : uniform(item.work.entry)) < 0) return;
      use(item);
      pipeline.release(iteration);
    }
  }

  // For the producer thread, once for each item.
  __device__ __forceinline__ void request_next(bool condition = true) { requested.arrive(condition); }
};

// Calls `launcher.operator()<T, has_softcap_or_dropout, has_mask>()`. Heads of 72 to 96 have kernels of their own, with
// none of these options, which keep the tiles of 128 and skip the empty columns.
template <int kHeadDim, class AnyParams, class Launcher>
cudaError_t with_variant_of_size(const AnyParams& params, const Launcher& launcher) {
  return with_variant(params.dtype, params.has_softcap_or_dropout(), [&]<class T, bool kHasSoftcapOrDropout>() {
    if constexpr (kHeadDim % 64 != 0) {
      return launcher.template operator()<T, false, false>();
    } else {
      return params.mask.is_given() ? launcher.template operator()<T, kHasSoftcapOrDropout, true>()
                                    : launcher.template operator()<T, kHasSoftcapOrDropout, false>();
    }
  });
}

// Each is compiled in a file of its own for each size.
template <int kHeadDim, int kHeadDimV>
cudaError_t launch_forward_kernel(const ForwardParams& params, cudaStream_t stream);
template <int kHeadDim, int kHeadDimV>
cudaError_t launch_float8_kernel(const ForwardParams& params, cudaStream_t stream);
template <int kHeadDim, int kHeadDimV>
cudaError_t launch_backward_kernel(const BackwardParams& params, cudaStream_t stream);
template <>
cudaError_t launch_backward_kernel<256, 256>(const BackwardParams& params, cudaStream_t stream);

}  // namespace torchweld::attention
