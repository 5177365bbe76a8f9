// One thread's walk down its column of a tile.
#pragma once

#include "kernels/common/async_copy.cuh"
#include "kernels/group_norm/passes.cuh"

namespace torchweld::group_norm {

// With `kStashed`, the thread copies its vectors to slots of its own in shared memory and reads them from there.
template <class Pass, Layout kLayout, bool kStashed>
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

  __device__ __forceinline__ void start_stashing() const {
    if constexpr (kStashed) {
      for (int load = 0; load < loads_; ++load) {
#pragma unroll
        for (int which = 0; which < kInputs; ++which) {
          copy_async(shared_address(slot(load, which)), input(which) + first_ + load * step_);
        }
      }
      commit_copies();
    }
  }

  // Calls `use(offset, inputs)` for each vector and each unaligned element, with an array of Floats.
  template <class Use>
  __device__ __forceinline__ void for_each(const Use& use) const {
    if constexpr (kStashed) wait_for_copies<0>();
    stream<kStashed ? 2 : kLoadSize == 1 ? 8 : 4>(
        0, loads_, 1, [&](int load) { return kStashed ? from_stash(load) : from_memory<kLoadSize>(first_ + load * step_); },
        [&](int load, const Loaded<kLoadSize>& loaded) { loaded.unpack_for(use, first_ + load * step_); });
    if constexpr (kLayout == Layout::kPixelVectors) {
      const Peeled<T> run = peeled();
      for (int edge = lane_; edge < run.edges(); edge += params_.plan.lanes) {
        from_memory<1>(start_ + run.edge(edge)).unpack_for(use, start_ + run.edge(edge));
      }
    }
  }

 private:
  template <int kSize>
  struct Loaded {
    Vector<T, kSize> vectors[kInputs];

    template <class Use>
    __device__ __forceinline__ void unpack_for(const Use& use, int64_t offset) const {
      Floats<kSize> floats[kInputs];
#pragma unroll
      for (int which = 0; which < kInputs; ++which) floats[which] = vectors[which].unpack();
      use(offset, floats);
    }
  };

  __device__ __forceinline__ const T* input(int which) const {
    return static_cast<const T*>(which == 0 ? params_.input : params_.grad_out);
  }

  __device__ __forceinline__ Peeled<T> peeled() const { return {input(0) + start_, pixels_}; }

  __device__ __forceinline__ uint4* slot(int load, int which) const { return stash_ + (load * kInputs + which) * blockDim.x; }

  template <int kSize>
  __device__ __forceinline__ Loaded<kSize> from_memory(int64_t offset) const {
    Loaded<kSize> loaded;
#pragma unroll
    for (int which = 0; which < kInputs; ++which) loaded.vectors[which] = Vector<T, kSize>::load(input(which) + offset);
    return loaded;
  }

  __device__ __forceinline__ Loaded<kLoadSize> from_stash(int load) const {
    Loaded<kLoadSize> loaded;
#pragma unroll
    for (int which = 0; which < kInputs; ++which) {
      loaded.vectors[which] = Vector<T, kLoadSize>::load(reinterpret_cast<const T*>(slot(load, which)));
    }
    return loaded;
  }

  const Params& params_;
  uint4* stash_;
  int lane_, channel_, pixels_, loads_;
  int64_t start_, first_, step_;
};

}  // namespace torchweld::group_norm
