// The kernels of group norm, for either direction. plan.h describes the tiling.
//
// fused_tiles                        2 passes over memory forward and 3 backward. A block of up to 512 threads holds
//                                    its tile in up to 99 KB of shared memory; a cluster of up to 8 shares the sums.
// sum_tiles, join_tiles, map_tiles   3 and 5 passes, for groups too large for that.
//
// All threads have one role. No atomics are used.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/group_norm/column.cuh"

namespace torchweld::group_norm {

constexpr int kJoinThreads = 256;

struct SharedArrays {
  uint4* stash;
  Pair<float>* lane_sums;
  Pair<double>*tile_sums, *shares;  // for each channel of the tile
  Terms* terms;
  static_assert(2 * sizeof(Pair<double>) + sizeof(Terms) <= kSharedBytesPerChannel);

  __device__ __forceinline__ explicit SharedArrays(const Plan& plan) {
    extern __shared__ uint4 memory[];
    stash = memory;
    lane_sums = reinterpret_cast<Pair<float>*>(memory + plan.stash_bytes() / 16);
    tile_sums = reinterpret_cast<Pair<double>*>(lane_sums + plan.lane_sum_bytes() / 8);
    shares = tile_sums + plan.tile_channels;
    terms = reinterpret_cast<Terms*>(shares + plan.tile_channels);
  }
};

// Has the block compute each channel's terms once, then hands this thread those of its column.
template <int kChannels, class Compute>
__device__ __forceinline__ void share_terms(const Tile& tile, const SharedArrays& shared, int first, Terms (&terms)[kChannels],
                                            const Compute& compute) {
  for (int channel = threadIdx.x; channel < tile.channels.size(); channel += blockDim.x) shared.terms[channel] = compute(channel);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChannels; ++i) terms[i] = shared.terms[first + i];
}

// Calls `keep(channel, sums)` once for each channel of the tile.
template <class Pass, Layout kLayout, bool kStashed, class Keep>
__device__ __forceinline__ void sum_tile(const Params& params, const Tile& tile, const SharedArrays& shared,
                                         const Column<Pass, kLayout, kStashed>& column, const Keep& keep) {
  constexpr int kChannels = Column<Pass, kLayout, kStashed>::kChannels;
  constexpr bool kAlongPixels = kLayout == Layout::kPixelVectors;
  const Plan& plan = params.plan;
  Terms terms[kChannels];
  share_terms(tile, shared, column.channel(), terms,
              [&](int channel) { return Pass::summing_terms(params, tile, tile.channels.begin + channel); });

  Pair<float> sums[kChannels] = {};
  column.for_each([&](int64_t, const auto& inputs) { Pass::add(params.activation, inputs, terms, sums); });
  if constexpr (kAlongPixels) sums[0] = reduce_lanes(sums[0], min(plan.lanes, kWarpSize));
#pragma unroll
  for (int i = 0; i < kChannels; ++i) shared.lane_sums[i * blockDim.x + threadIdx.x] = sums[i];
  __syncthreads();

  const int columns = tile.channels.size() / kChannels;
  for (int index = threadIdx.x; index < tile.channels.size(); index += blockDim.x) {
    const int within = index / columns, which = index % columns;
    const Pair<float>* of_lanes = shared.lane_sums + within * blockDim.x + (kAlongPixels ? which * plan.lanes : which);
    Pair<float> total{};
    for (int lane = 0; lane < plan.lanes; lane += kAlongPixels ? kWarpSize : 1) {
      total = total + of_lanes[kAlongPixels ? lane : lane * plan.columns()];
    }
    const int channel = which * kChannels + within;
    keep(channel, Pass::widen(total, shared.terms[channel], tile.pixels.size()));
  }
}

// `group_of(channel)` gives the finished group of a channel of the tile.
template <class Pass, Layout kLayout, bool kStashed, class GroupOf>
__device__ __forceinline__ void map_tile(const Params& params, const Tile& tile, const SharedArrays& shared,
                                         const Column<Pass, kLayout, kStashed>& column, const GroupOf& group_of) {
  using T = typename Pass::T;
  Terms terms[Column<Pass, kLayout, kStashed>::kChannels];
  share_terms(tile, shared, column.channel(), terms, [&](int channel) {
    return Pass::mapping_terms(params, tile.sample, tile.channels.begin + channel, group_of(channel));
  });
  column.for_each([&]<int kSize>(int64_t offset, const Floats<kSize>(&inputs)[Pass::kInputs]) {
    Vector<T, kSize>::pack(Pass::map(params.activation, inputs, terms)).store(static_cast<T*>(params.result) + offset);
  });
}

__device__ __forceinline__ Pair<double> group_means(const Sizes& sizes, const Pair<double>& sums) {
  const double share = 1.0 / (static_cast<double>(sizes.group_channels()) * sizes.pixels);
  return {sums.first * share, sums.second * share};
}

template <class Pass, Layout kLayout>
__global__ void __launch_bounds__(kMaxThreads, 1) fused_tiles(const __grid_constant__ Params params) {
  const Tile tile(params.sizes, params.plan, blockIdx.x);
  const SharedArrays shared(params.plan);
  const Column<Pass, kLayout, kLayout != Layout::kChannelScalars> column(params, tile, shared.stash);
  const int splits = params.plan.splits, group_channels = params.sizes.group_channels();

  column.start_stashing();
  sum_tile(params, tile, shared, column, [&](int channel, const Pair<double>& sums) { shared.tile_sums[channel] = sums; });
  if (splits > 1) {
    arrive_at_cluster();
    wait_for_cluster();
  } else {
    __syncthreads();
  }
  for (int channel = threadIdx.x; channel < tile.channels.size(); channel += blockDim.x) {
    Pair<double> sums{};
    for (int split = 0; split < splits; ++split) sums = sums + in_block(shared.tile_sums, split)[channel];
    shared.shares[channel] = Pass::share_of_group(params, tile.sample, tile.channels.begin + channel, sums, tile.split == 0);
  }
  if (splits > 1) arrive_at_cluster();
  __syncthreads();

  map_tile(params, tile, shared, column, [&](int channel) {
    const int first = channel / group_channels * group_channels, group = (tile.channels.begin + channel) / group_channels;
    Pair<double> sums{};
    for (int member = 0; member < group_channels; ++member) sums = sums + shared.shares[first + member];
    const auto finished = Pass::finish_group(params, tile.sample, group, group_means(params.sizes, sums));
    const bool needed_by_backward = Pass::kInputs == 1;
    if (needed_by_backward && tile.split == 0 && channel == first) Pass::stored_group(params, tile.sample, group) = finished;
    return finished;
  });
  if (splits > 1) wait_for_cluster();  // the others may still be reading this block's sums
}

template <class Pass, Layout kLayout>
__global__ void __launch_bounds__(kMaxThreads) sum_tiles(const __grid_constant__ Params params) {
  const Tile tile(params.sizes, params.plan, blockIdx.x);
  const SharedArrays shared(params.plan);
  Pair<double>* tile_sums = scratch<double>(params, 0);
  sum_tile(params, tile, shared, Column<Pass, kLayout, false>(params, tile, nullptr), [&](int channel, const Pair<double>& sums) {
    tile_sums[(tile.sample * params.sizes.channels + tile.channels.begin + channel) * params.plan.splits + tile.split] = sums;
  });
}

// A block for each group. Each `team` adjacent threads add the splits of one channel.
template <class Pass>
__global__ void __launch_bounds__(kJoinThreads) join_tiles(const __grid_constant__ Params params, int team) {
  const Sizes& sizes = params.sizes;
  const int64_t sample = blockIdx.x / sizes.groups;
  const int group = blockIdx.x % sizes.groups, splits = params.plan.splits, lane = threadIdx.x % team;
  const Range channels{group * sizes.group_channels(), (group + 1) * sizes.group_channels()};

  Pair<double> shares{};
  for (int first = channels.begin; first < channels.end; first += kJoinThreads / team) {
    const int channel = first + threadIdx.x / team;
    const Pair<double>* of_splits = scratch<double>(params, 0) + (sample * sizes.channels + channel) * splits;
    Pair<double> sums{};
    stream<8>(
        lane, channels.contains(channel) ? splits : 0, team, [&](int split) { return of_splits[split]; },
        [&](int, const Pair<double>& of_split) { sums = sums + of_split; });
    sums = reduce_lanes(sums, team);
    if (channels.contains(channel) && lane == 0) shares = shares + Pass::share_of_group(params, sample, channel, sums, true);
  }
  shares = reduce_block(shares);
  if (threadIdx.x == 0) {
    Pass::stored_group(params, sample, group) = Pass::finish_group(params, sample, group, group_means(sizes, shares));
  }
}

template <class Pass, Layout kLayout>
__global__ void __launch_bounds__(kMaxThreads) map_tiles(const __grid_constant__ Params params) {
  // Last tile first: what sum_tiles read last is still in L2.
  const Tile tile(params.sizes, params.plan, gridDim.x - 1 - blockIdx.x);
  map_tile(params, tile, SharedArrays(params.plan), Column<Pass, kLayout, false>(params, tile, nullptr), [&](int channel) {
    return Pass::stored_group(params, tile.sample, (tile.channels.begin + channel) / params.sizes.group_channels());
  });
}

template <class Pass, Layout kLayout>
cudaError_t launch_layout(const Params& params, cudaStream_t stream) {
  const Plan& plan = params.plan;
  const Grid grid{plan.blocks(params.sizes), plan.threads, plan.shared_bytes(), plan.fused ? plan.splits : 1};
  if (plan.fused) return launch(fused_tiles<Pass, kLayout>, grid, stream, params);

  const int team = static_cast<int>(std::bit_floor<unsigned>(std::min(plan.splits, kWarpSize)));
  TORCHWELD_TRY(launch(sum_tiles<Pass, kLayout>, grid, stream, params));
  TORCHWELD_TRY(launch(join_tiles<Pass>, {params.sizes.batch * params.sizes.groups, kJoinThreads}, stream, params, team));
  return launch(map_tiles<Pass, kLayout>, grid, stream, params);
}

template <template <class> class Pass>
cudaError_t launch_pass(const Params& params, cudaStream_t stream) {
  return with_type(params.sizes.dtype, [&]<class T>() {
    if (params.plan.layout == Layout::kPixelVectors) return launch_layout<Pass<T>, Layout::kPixelVectors>(params, stream);
    if (params.plan.layout == Layout::kChannelVectors) return launch_layout<Pass<T>, Layout::kChannelVectors>(params, stream);
    return launch_layout<Pass<T>, Layout::kChannelScalars>(params, stream);
  });
}

}  // namespace torchweld::group_norm
