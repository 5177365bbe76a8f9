// The kernels of group norm, for either direction. plan.h describes the tiling.
//
// The two fused kernels make 2 passes over memory in forward and 3 in backward. A block of up to 512 threads holds its
// tile in up to 113 KB of shared memory, and loads the next tile while it writes the last.
//
// clustered_tiles  reduces a group's sums over a cluster of up to 8 blocks, which has a fixed share of the tiles.
// scheduled_tiles  takes its tiles from a counter, or has a block for each, and reduces by a grid reduce.
//
// sum_tiles, combine_tiles and map_tiles make 3 and 5 passes between them, for groups too large for that.
//
// All threads have one role. No sum is added by an atomic.
#pragma once

#include <bit>

#include "kernels/common/device/cluster.cuh"
#include "kernels/common/device/reduce.cuh"
#include "kernels/common/host/occupancy.cuh"
#include "kernels/group_norm/column.cuh"
#include "kernels/group_norm/grid_reduce.cuh"
#include "kernels/group_norm/tile_scheduler.cuh"

namespace torchweld::group_norm {

constexpr int kCombineThreads = 256, kPrefetchEighths = 3;

// The terms of a vector of channels take most of a thread's registers.
template <class Pass, Layout kLayout>
constexpr int kMaxRegisters = kLayout == Layout::kPixelVectors ? 64
                              : Pass::kInputs == 1             ? 80
                                                               : 96;

struct SharedArrays {
  uint4* smem_tile;
  Pair<float>* lane_sums;
  // From here on, one for each channel of the tile. Successive tiles alternate between two sets of sums and channels.
  Pair<double>*tile_sums, *shares;
  Channel* channels;
  Terms* terms;
  static_assert(3 * sizeof(Pair<double>) + 2 * sizeof(Channel) + sizeof(Terms) == kSmemBytesPerChannel);
  // These pass tiles from the scheduler's lane to the block, and name a split that a grid reduce lacks.
  struct Broadcasts {
    uint32_t taken, taken_early, missing;
  }* broadcasts;

  __device__ __forceinline__ SharedArrays(const Plan& plan, int set) {
    extern __shared__ uint4 memory[];
    smem_tile = memory;
    lane_sums = reinterpret_cast<Pair<float>*>(memory + plan.smem_tile_bytes() / 16);
    shares = reinterpret_cast<Pair<double>*>(lane_sums + plan.lane_sum_bytes() / 8);
    tile_sums = shares + (1 + set) * plan.tile_channels;
    terms = reinterpret_cast<Terms*>(shares + 3 * plan.tile_channels);
    channels = reinterpret_cast<Channel*>(terms + plan.tile_channels) + set * plan.tile_channels;
    broadcasts =
        reinterpret_cast<Broadcasts*>(reinterpret_cast<char*>(shares) + plan.tile_channels * kSmemBytesPerChannel);
  }
};

// One block's work on its tile. Channels count from the tile's first.
template <class Pass, Layout kLayout, bool kKept>
class TileWorker {
 public:
  __device__ __forceinline__ TileWorker(const Params& params, uint32_t block, int set = 0)
      : tile(params.sizes, params.plan, block),
        smem(params.plan, set),
        column(params, tile, smem.smem_tile),
        params_(&params) {}

  template <class Visit>
  __device__ __forceinline__ void for_each_channel(const Visit& visit) const {
#pragma unroll 1
    for (int channel = threadIdx.x; channel < tile.channels.size(); channel += blockDim.x) visit(channel);
  }

  __device__ __forceinline__ Channel describe(int channel) const {
    return Pass::describe(*params_, tile.sample, tile.channels.begin + channel, tile.pixels);
  }

  __device__ __forceinline__ void share_descriptions() const {
#pragma unroll 1  // the last threads, since the first may be adding up sums
    for (int channel = blockDim.x - 1 - threadIdx.x; channel < tile.channels.size(); channel += blockDim.x)
      smem.channels[channel] = describe(channel);
  }

  // Calls `keep(channel, sums)` once for each channel. Their descriptions must be shared.
  // Any `before_barrier()` runs between the thread's own sums and the block's.
  template <class Keep, class... BeforeBarrier>
  __device__ __forceinline__ void sum(const Keep& keep, const BeforeBarrier&... before_barrier) const {
    constexpr bool kAlongPixels = kLayout == Layout::kPixelVectors;
    const Plan& plan = params_->plan;
    Terms terms[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) terms[i] = Pass::summing_terms(smem.channels[column.channel() + i]);

    Pair<float> sums[kChannels] = {};
    column.template for_each<true>([&]<int kSize>(int64_t, const Floats<kSize>& x, const Floats<kSize>& grad_out) {
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        sums[i % kChannels] = sums[i % kChannels] + Pass::summands(terms[i % kChannels], x[i], grad_out[i]);
    });
    if constexpr (kAlongPixels) sums[0] = warp_reduce(sums[0], min(plan.lanes, kWarpSize));
#pragma unroll
    for (int i = 0; i < kChannels; ++i) smem.lane_sums[i * blockDim.x + threadIdx.x] = sums[i];
    (before_barrier(), ...);
    __syncthreads();

    const int columns = tile.channels.size() / kChannels;
    const int parts = kAlongPixels ? ceil_div(plan.lanes, kWarpSize) : plan.lanes,
              spacing = kAlongPixels ? kWarpSize : plan.columns();
    for_each_channel([&](int index) {
      const int within = kChannels == 1 ? 0 : index / columns, which = index - within * columns;
      const Pair<float>* of_lanes = smem.lane_sums + within * blockDim.x + (kAlongPixels ? which * plan.lanes : which);
      Pair<float> total{};
#pragma unroll 8
      for (int part = 0; part < parts; ++part) total = total + of_lanes[part * spacing];
      const int channel = which * kChannels + within;
      keep(channel, Pass::widen(total, smem.channels[channel], tile.pixels.size()));
    });
  }

  // The block computes each channel's terms once.
  template <class TermsOf>
  __device__ __forceinline__ void map(const TermsOf& terms_of,
                                      const Column<Pass, kLayout, kKept>* next = nullptr) const {
    using T = typename Pass::T;
    for_each_channel([&](int channel) { smem.terms[channel] = terms_of(channel); });
    __syncthreads();
    Terms terms[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) terms[i] = smem.terms[column.channel() + i];
    column.template for_each<!kKept>(
        [&]<int kSize>(int64_t offset, const Floats<kSize>& x, const Floats<kSize>& grad_out) {
          Floats<kSize> result;
#pragma unroll
          for (int i = 0; i < kSize; ++i) result[i] = Pass::map(terms[i % kChannels], x[i], grad_out[i]);
          Vector<T, kSize>::pack(result).store(static_cast<T*>(params_->result) + offset);
        },
        next);
  }

  Tile tile;
  SharedArrays smem;
  Column<Pass, kLayout, kKept> column;

 private:
  static constexpr int kChannels = Column<Pass, kLayout, kKept>::kChannels;

  const Params* params_;
};

__device__ __forceinline__ Pair<double> group_means(const Params& params, const Pair<double>& sums) {
  return {sums.first * params.inverse_group_size, sums.second * params.inverse_group_size};
}

// For one warp, a while before the whole block has to wait for them.
template <class Pass>
__device__ __forceinline__ void prefetch_descriptions(const Params& params, const Tile& tile) {
#pragma unroll 1
  for (int channel = tile.channels.begin + lane_index(); channel < tile.channels.end; channel += kWarpSize) {
    for (const AnyFloats* tensor : {&params.weight, &params.bias}) {
      if (tensor->data) prefetch(static_cast<const char*>(tensor->data) + int64_t{channel} * size_of(tensor->dtype));
    }
    Pass::prefetch_description(params, tile.sample, channel, tile.pixels);
  }
}

// The second pass of a fused kernel. A group's sums are the `members` entries of `shares` from its first channel on.
template <class Pass, Layout kLayout>
__device__ __forceinline__ void map_fused(const Params& params, const TileWorker<Pass, kLayout, true>& worker,
                                          const Pair<double>* shares, int members,
                                          const Column<Pass, kLayout, true>& next) {
  const Plan& plan = params.plan;
  const Tile& tile = worker.tile;
  const auto terms_of = [&](int channel) {
    const int first = plan.by_group_channels.quotient(channel) * plan.group_channels;
    Pair<double> sums{};
#pragma unroll 5
    for (int member = 0; member < members; ++member) sums = sums + shares[first + member];
    const auto group = Pass::finish_group(params, worker.smem.channels[channel], group_means(params, sums));
    const bool needed_by_backward = Pass::kInputs == 1;
    if (needed_by_backward && tile.split == 0 && channel == first)
      Pass::stored_group(params, tile.sample, plan.by_group_channels.quotient(tile.channels.begin + channel)) = group;
    return Pass::mapping_terms(worker.smem.channels[channel], group);
  };
  worker.map(terms_of, &next);
}

template <class Pass, Layout kLayout>
__global__ void __maxnreg__(scheduled_registers(kLayout))
    scheduled_tiles(const __grid_constant__ Params params, uint32_t tiles) {
  constexpr int kMaxSpins = 100;  // reads, or tens of microseconds: several times what a running block needs
  constexpr uint32_t kNotTaken = TileScheduler::kNotTaken;
  using Worker = TileWorker<Pass, kLayout, true>;
  const Plan& plan = params.plan;
  const bool is_persistent = gridDim.x < tiles;
  TileScheduler scheduler(params);
  uint32_t own = blockIdx.x, following = tiles;
  if (is_persistent) {
    // Some block is about to take this tile.
    Worker(params, blockIdx.x).column.prefetch(kPrefetchEighths);
    pdl_wait();
    own = scheduler.take_after(0, 0, SharedArrays(plan, 0).broadcasts->taken), following = kNotTaken;
  }

  const auto prefetch_for_later_block = [&](bool is_time) {
    if (is_time && !is_persistent && own + plan.prefetch_distance < tiles)
      Worker(params, own + plan.prefetch_distance).column.prefetch(8);
  };

  // The `current` tile is the block's `own`, except in a fallback: then it sums each missing split, and its own again.
  // A block that has waited in vain does not spin again until it finds all splits of its tile taken.
  bool is_loading = false;
#pragma unroll 1
  for (uint32_t current = own, set = 0, spins = kMaxSpins; own < tiles;) {
    const Worker worker(params, current, set);
    const Tile& tile = worker.tile;
    const SharedArrays& smem = worker.smem;
    const uint32_t first = current - tile.split, end = plan.splits > 1 ? first + plan.splits : 0;
    if (!is_loading) {
      worker.column.start_loading(0);
      worker.share_descriptions();
      worker.column.start_loading(1);
      __syncthreads();
    }
    prefetch_for_later_block(plan.prefetches_early);
    // The counter answers while the tile is being summed.
    if (scheduler.is_acting() && following == kNotTaken) following = scheduler.take_after(end, 1);
    const auto keep = [&](int channel, const Pair<double>& sums) {
      smem.tile_sums[channel] = Pass::share_of_group(smem.channels[channel], sums);
      if (current == own)
        Pass::keep_channel_sums(params, tile.sample * plan.splits + tile.split, tile.channels.begin + channel, sums);
    };
    worker.sum(keep, [&] {
      if (!scheduler.is_acting()) return;
      smem.broadcasts->taken_early = following;
      smem.broadcasts->missing = GridReducer::kNoneMissing;
    });
    following = smem.broadcasts->taken_early;
    if (following < tiles && threadIdx.x >= blockDim.x - kWarpSize)
      prefetch_descriptions<Pass>(params, Tile(params.sizes, plan, following));
    const GridReducer reducer(params, first);
    if (plan.splits > 1) {
      __syncthreads();
      pdl_wait();
      reducer.publish(tile.split, smem.tile_sums);
      if (following == kNotTaken) following = scheduler.take_after(end, spins, smem.broadcasts->taken);
      spins = following == kNotTaken ? 0 : kMaxSpins;
    }

    Worker next(params, min(following, tiles - 1), set ^ 1);
    following < tiles ? next.share_descriptions() : next.column.drop();
    next.column.prefetch(plan.prefetch_eighths);
    prefetch_for_later_block(!plan.prefetches_early);
    if (plan.splits > 1) reducer.receive(smem.shares, spins, &smem.broadcasts->missing);
    __syncthreads();
    const uint32_t missing = smem.broadcasts->missing;
    if (missing != GridReducer::kNoneMissing || current != own) [[unlikely]] {
      current = missing == GridReducer::kNoneMissing ? own : first + GridReducer::split_in(missing);
      is_loading = false;
      continue;
    }

    if (following >= tiles && following != kNotTaken) pdl_launch_dependents();
    if (following < tiles && plan.splits > 1 && scheduler.is_acting()) scheduler.look();
    map_fused(params, worker, plan.splits > 1 ? smem.shares : smem.tile_sums,
              plan.splits > 1 ? plan.parts() : plan.group_channels, next.column);

    is_loading = following != kNotTaken;
    current = own = is_loading ? following : scheduler.take_after(0, 0, smem.broadcasts->taken);
    following = kNotTaken, set ^= 1;
  }
}

template <class Pass, Layout kLayout>
__global__ void __maxnreg__(kFusedRegisters)
    clustered_tiles(const __grid_constant__ Params params, const __grid_constant__ Waves waves) {
  using Worker = TileWorker<Pass, kLayout, true>;
  const int cluster = params.plan.splits;
  const uint32_t wave = waves.by_blocks.quotient(blockIdx.x), place = blockIdx.x - wave * waves.blocks;
  const uint32_t first = waves.starts[wave] + place, end = waves.starts[wave + 1];
  Worker worker(params, first);
  worker.column.start_loading(0);
  worker.share_descriptions();
  worker.column.start_loading(1);
  __syncthreads();

#pragma unroll 1
  for (uint32_t following = first + waves.blocks, iteration = 0;; following += waves.blocks, ++iteration) {
    const Tile& tile = worker.tile;
    const SharedArrays& smem = worker.smem;
    const bool is_last = following >= end;
    // While the tile's loads are in flight, the block sets up the next tile.
    Worker next(params, min(following, end - 1), ~iteration % 2);
    if (is_last) next.column.drop();
    next.column.pin();
    if (!is_last && threadIdx.x >= blockDim.x - kWarpSize) prefetch_descriptions<Pass>(params, next.tile);
    worker.sum([&](int channel, const Pair<double>& sums) {
      smem.tile_sums[channel] = cluster > 1 ? sums : Pass::share_of_group(smem.channels[channel], sums);
      if (cluster == 1)
        Pass::keep_channel_sums(params, tile.sample * params.plan.splits + tile.split, tile.channels.begin + channel,
                                sums);
    });
    if (cluster > 1) cluster_arrive_release_smem();
    is_last ? pdl_launch_dependents() : next.share_descriptions();
    next.column.prefetch(kPrefetchEighths);
    // A block of the next wave is about to take this tile.
    if (kLayout == Layout::kPixelVectors && is_last && blockIdx.x + waves.blocks < gridDim.x)
      Worker(params, end + place).column.prefetch(kPrefetchEighths);
    if (cluster > 1) {
      cluster_wait();
      worker.for_each_channel([&](int channel) {
        Pair<double> sums{};
        stream<kPortableCluster>(
            0, cluster, 1, [&](int split) { return map_to_rank(smem.tile_sums, split)[channel]; },
            [&](int, const Pair<double>& of_split) { sums = sums + of_split; });
        smem.shares[channel] = Pass::share_of_group(smem.channels[channel], sums);
        if (tile.split == 0) Pass::keep_channel_sums(params, tile.sample, tile.channels.begin + channel, sums);
      });
    }
    __syncthreads();
    if (is_last && cluster > 1) cluster_arrive_relaxed();

    map_fused(params, worker, cluster > 1 ? smem.shares : smem.tile_sums, params.plan.group_channels, next.column);
    if (is_last) break;
    // Vectors of channels leave no registers to hold all of `next` meanwhile.
    worker = kLayout == Layout::kPixelVectors ? next : Worker(params, opaque(following), ~iteration % 2);
  }
  if (cluster > 1) cluster_wait();  // the others may still be reading this block's sums
}

template <class Pass, Layout kLayout>
__global__ void __maxnreg__((kMaxRegisters<Pass, kLayout>)) sum_tiles(const __grid_constant__ Params params) {
  const TileWorker<Pass, kLayout, false> worker(params, blockIdx.x);
  const Tile& tile = worker.tile;
  worker.column.start_loading();
  worker.share_descriptions();
  __syncthreads();
  pdl_launch_dependents();
  worker.sum([&](int channel, const Pair<double>& sums) {
    const int64_t row = tile.sample * params.sizes.channels + tile.channels.begin + channel;
    scratch<double>(params, 0)[row * params.plan.splits + tile.split] = sums;
  });
}

// A block for each group. Each `threads_per_channel` adjacent threads add the splits of one channel.
template <class Pass>
__global__ void __launch_bounds__(kCombineThreads, 1)
    combine_tiles(const __grid_constant__ Params params, int threads_per_channel) {
  const Sizes& sizes = params.sizes;
  const int64_t sample = blockIdx.x / sizes.groups;
  const int group = blockIdx.x % sizes.groups, splits = params.plan.splits, lane = threadIdx.x % threads_per_channel;
  const Range channels{group * sizes.group_channels(), (group + 1) * sizes.group_channels()};

  pdl_launch_dependents();
  pdl_wait();
  Pair<double> shares{};
  Channel member;
  for (int first = channels.begin; first < channels.end; first += blockDim.x / threads_per_channel) {
    const int channel = first + threadIdx.x / threads_per_channel;
    const Pair<double>* of_splits = scratch<double>(params, 0) + (sample * sizes.channels + channel) * splits;
    member = Pass::describe(params, sample, min(channel, channels.end - 1), {});
    Pair<double> sums{};
    stream<8>(
        lane, channels.contains(channel) ? splits : 0, threads_per_channel, [&](int split) { return of_splits[split]; },
        [&](int, const Pair<double>& of_split) { sums = sums + of_split; });
    sums = warp_reduce(sums, threads_per_channel);
    if (channels.contains(channel) && lane == 0) {
      shares = shares + Pass::share_of_group(member, sums);
      Pass::keep_channel_sums(params, sample, channel, sums);
    }
  }
  shares = block_reduce(shares);
  if (threadIdx.x == 0)
    Pass::stored_group(params, sample, group) = Pass::finish_group(params, member, group_means(params, shares));
}

template <class Pass, Layout kLayout>
__global__ void __maxnreg__((kMaxRegisters<Pass, kLayout>)) map_tiles(const __grid_constant__ Params params) {
  // Last tile first: what sum_tiles read last is still in L2.
  const TileWorker<Pass, kLayout, false> worker(params, gridDim.x - 1 - blockIdx.x);
  worker.column.start_loading();
  pdl_launch_dependents();
  pdl_wait();
  worker.map([&](int channel) {
    const int group = params.plan.by_group_channels.quotient(worker.tile.channels.begin + channel);
    return Pass::mapping_terms(worker.describe(channel), Pass::stored_group(params, worker.tile.sample, group));
  });
}

template <class Pass, Layout kLayout>
cudaError_t launch_layout(const Params& params, cudaStream_t stream) {
  const Plan& plan = params.plan;
  Grid grid{plan.blocks(params.sizes), plan.threads, plan.smem_bytes(), plan.cluster()};
  if constexpr (kLayout != Layout::kChannelScalars) {
    const int64_t tiles = grid.blocks;
    if (tiles > std::numeric_limits<int>::max()) return cudaErrorInvalidConfiguration;
    if (plan.fused && plan.grid_blocks > 0) {
      grid.blocks = plan.grid_blocks;
      grid.uses_pdl = plan.splits > 1 || grid.blocks < tiles;
      if (grid.uses_pdl) TORCHWELD_TRY(clear_partials(params, stream));
      return launch(scheduled_tiles<Pass, kLayout>, grid, stream, params, tiles);
    }
    if (plan.fused) {
      const auto kernel = clustered_tiles<Pass, kLayout>;
      int at_once = 0;
      TORCHWELD_TRY(query_occupancy(reinterpret_cast<const void*>(kernel), grid, at_once));
      const Waves waves = plan_waves(tiles, int64_t{at_once} * plan.splits);
      grid.blocks = waves.grid_blocks();
      return launch(kernel, grid, stream, params, waves);
    }
  }

  const int threads_per_channel = static_cast<int>(std::bit_floor<unsigned>(std::min(plan.splits, kWarpSize)));
  const int combine_threads = static_cast<int>(std::min<int64_t>(
      kCombineThreads, round_up(int64_t{threads_per_channel} * params.sizes.group_channels(), kWarpSize)));
  TORCHWELD_TRY(launch(sum_tiles<typename Pass::SummingPass, kLayout>, grid, stream, params));
  TORCHWELD_TRY(
      launch(combine_tiles<typename Pass::CombiningPass>,
             {.blocks = params.sizes.batch * params.sizes.groups, .threads = combine_threads, .uses_pdl = true}, stream,
             params, threads_per_channel));
  grid.uses_pdl = true;
  return launch(map_tiles<Pass, kLayout>, grid, stream, params);
}

cudaError_t launch_rows(const Params& params, cudaStream_t stream);

template <template <class, Activation> class AnyPass>
cudaError_t launch_pass(const Params& params, cudaStream_t stream) {
  if (params.row_plan.threads_per_row > 0) return launch_rows(params, stream);
  return with_type(params.sizes.dtype, [&]<class T>() {
    return with_activation(params.activation, [&]<Activation kActivation>() {
      using Pass = AnyPass<T, kActivation>;
      if (params.plan.layout == Layout::kPixelVectors)
        return launch_layout<Pass, Layout::kPixelVectors>(params, stream);
      if (params.plan.layout == Layout::kChannelVectors)
        return launch_layout<Pass, Layout::kChannelVectors>(params, stream);
      return launch_layout<Pass, Layout::kChannelScalars>(params, stream);
    });
  });
}

}  // namespace torchweld::group_norm
