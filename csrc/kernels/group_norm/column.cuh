// One thread's walk down its column of a tile.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/group_norm/passes.cuh"

namespace torchweld::group_norm {

// Vectors come by cp.async, through slots of the thread's own in shared memory, so that loads stay in flight without
// holding registers. With `kKept` there is a slot for each, and the column can be walked twice; otherwise they form a
// ring.
template <class Pass, Layout kLayout, bool kKept>
class Column {
 public:
  using T = typename Pass::T;
  static constexpr int kInputs = Pass::kInputs;
  static constexpr int kLoadSize = kLayout == Layout::kChannelScalars ? 1 : kVectorSize<T>;
  static constexpr int kChannels = kLayout == Layout::kChannelVectors ? kLoadSize : 1;

  __device__ __forceinline__ Column(const Params& params, const Tile& tile, uint4* stash)
      : params_(params), stash_(stash + threadIdx.x) {
    const Plan& plan = params.plan;
    const bool along_pixels = kLayout == Layout::kPixelVectors;
    lane_ = along_pixels ? threadIdx.x % plan.lanes : threadIdx.x / plan.columns();
    channel_ = kChannels * (along_pixels ? threadIdx.x / plan.lanes : threadIdx.x % plan.columns());
    const bool active = lane_ < plan.lanes && channel_ < tile.channels.size();
    if (!active) channel_ = 0;
    start_ = offset_of(params.sizes, tile.sample, tile.channels.begin + channel_, tile.pixels.begin);
    pixels_ = active ? tile.pixels.size() : 0;

    const Peeled<T> run = peeled();
    const int64_t spacing = along_pixels ? kLoadSize : params.sizes.channels;
    first_ = start_ + (along_pixels ? run.head : 0) + lane_ * spacing;
    step_ = plan.lanes * spacing;
    loads_ = max(0, ceil_div((along_pixels ? run.vectors : pixels_) - lane_, plan.lanes));
  }

  // The first of this thread's channels, counted within the tile.
  __device__ __forceinline__ int channel() const { return channel_; }

  __device__ __forceinline__ void start_loading() const {
    if constexpr (kLoadSize > 1) {
#pragma unroll 1
      for (int load = 0; load < kRingSlots; ++load) fetch(load);
    }
  }

  // Calls `use(offset, x, grad_out)` with the Floats of each vector and each unaligned element. Forward gets x twice.
  template <bool kFirstWalk, class Use>
  __device__ __forceinline__ void for_each(const Use& use) const {
    if constexpr (kLoadSize == 1) {
      stream<8>(
          0, loads_, 1, [&](int load) { return element_at(first_ + load * step_); },
          [&](int load, const Elements& elements) {
            use(first_ + load * step_, elements.x.unpack(), elements.grad_out.unpack());
          });
    } else {
#pragma unroll(kChannels == 1 ? 2 : 1)
      for (int load = 0; load < loads_; ++load) {
        if constexpr (kFirstWalk) wait_for_copies<kRingSlots - 1>();
        use(first_ + load * step_, Vector<T>{*slot(load, 0)}.unpack(), Vector<T>{*slot(load, kInputs - 1)}.unpack());
        if constexpr (kFirstWalk) fetch(load + kRingSlots);
      }
    }
    if constexpr (kLayout == Layout::kPixelVectors) {
      const Peeled<T> run = peeled();
#pragma unroll 1
      for (int edge = lane_; edge < run.edges(); edge += params_.plan.lanes) {
        const Elements elements = element_at(start_ + run.edge(edge));
        use(start_ + run.edge(edge), elements.x.unpack(), elements.grad_out.unpack());
      }
    }
  }

 private:
  static constexpr int kRingSlots = kRingVectors / kInputs;

  struct Elements {
    Vector<T, 1> x, grad_out;
  };

  __device__ __forceinline__ const T* input(int which) const {
    return static_cast<const T*>(which == 0 ? params_.input : params_.grad_out);
  }

  __device__ __forceinline__ Peeled<T> peeled() const { return {input(0) + start_, pixels_}; }

  __device__ __forceinline__ uint4* slot(int load, int which) const {
    return stash_ + ((kKept ? load : load & (kRingSlots - 1)) * kInputs + which) * blockDim.x;
  }

  __device__ __forceinline__ void fetch(int load) const {
    if (load < loads_) {
#pragma unroll
      for (int which = 0; which < kInputs; ++which)
        copy_async(shared_address(slot(load, which)), input(which) + first_ + load * step_);
    }
    commit_copies();
  }

  __device__ __forceinline__ Elements element_at(int64_t offset) const {
    return {{input(0)[offset]}, {input(kInputs - 1)[offset]}};
  }

  const Params& params_;
  uint4* stash_;
  int lane_, channel_, pixels_, loads_;
  int64_t start_, first_, step_;
};

}  // namespace torchweld::group_norm
