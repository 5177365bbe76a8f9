// What the Hopper forward and backward share: tensor maps, and the queue that feeds a persistent block.
#pragma once

#include "kernels/attention/steps.cuh"
#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"

namespace torchweld::attention {

using namespace sm90;

constexpr int kConsumers = 2;  // warpgroups
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;

struct SplitMap {
  HeadMap main, rope;
};

struct Maps {
  SplitMap q, k;
  HeadMap v, grad_out;
};

cudaError_t make_maps(Maps& maps, const Params& params, const Box& query_box, const Box& key_box);

// Loads q or k slab by slab, each from the tensor that holds it.
class SplitView {
 public:
  __device__ __forceinline__ SplitView(const SplitMap& map, const TokenSpan& span)
      : main_(map.main, span), rope_(map.rope, span) {}

  template <class AnyTile>
  __device__ __forceinline__ void load(const Sizes& sizes, AnyTile& tile, int token, int head, int rope_head,
                                       Barrier& barrier) const {
#pragma unroll 1
    for (int slab = 0; slab < AnyTile::kSlabs; ++slab) {
      const int feature = slab * AnyTile::kSlabColumns;
      if (feature < sizes.main_dim || sizes.main_dim == sizes.key_dim) {
        main_.load_box(tile.slab(slab).address(), token, head, feature, barrier);
      } else {
        rope_.load_box(tile.slab(slab).address(), token, rope_head, feature - sizes.main_dim, barrier);
      }
    }
  }

 private:
  SpanView main_, rope_;
};

// One thread draws items from the schedule; other warps follow it. An `Item` starts with its Work.
template <class Item>
struct WorkQueue {
  Item items[2];
  Ring<2> ring;

  // Calls `describe(item, work)` to fill each item, and `load(item)` once it is published. The next item is drawn only
  // then, as late as possible, so that it goes to the block that is really free first.
  template <class Describe, class Load>
  __device__ __forceinline__ void lead(const Geometry& geometry, const Schedule& schedule, const Describe& describe,
                                       const Load& load) {
    Work work = schedule.draw(geometry, true);
    for (uint32_t turn = 0;; ++turn) {
      Barrier& published = ring.acquire(turn);
      Item& item = items[ring.stage(turn)];
      if (work.entry < 0) {
        item.work.entry = -1;
        published.arrive();
        return;
      }
      describe(item, work);
      published.arrive();
      load(item);
      work = schedule.draw(geometry, false);
    }
  }

  // The item stays valid while `use(item)` runs. The whole warp must call.
  template <class Use>
  __device__ __forceinline__ void follow(const Use& use) {
    for (uint32_t turn = 0;; ++turn) {
      const Item& item = items[ring.wait(turn)];
      if (uniform(item.work.entry) < 0) return;
      use(item);
      ring.release(turn);
    }
  }
};

// Each is compiled in a file of its own for each size.
template <int kKeyDim, int kValueDim>
cudaError_t launch_forward_kernel(const ForwardParams& params, cudaStream_t stream);
template <int kKeyDim, int kValueDim>
cudaError_t launch_backward_kernel(const BackwardParams& params, cudaStream_t stream);

}  // namespace torchweld::attention
