// The memory-bound kernels around attention's backward. In the first two, 256 threads take 64 queries of one head.
//
// preprocess        finds each query's delta and lse, and clears what the main kernel neither writes nor clears of dQ
// postprocess       scales the dQ accumulator, or adds up the dQ partials, and writes the result in 16 bits
// sum_gqa_partials  adds up dK or dV over the head splits of a GQA group, 16 bytes a thread
#include <array>

#include "kernels/attention/gradient_rows.cuh"
#include "kernels/attention/launch.cuh"
#include "kernels/common/device/semaphore.cuh"
#include "kernels/common/device/vector.cuh"

namespace torchweld::attention {
namespace {

constexpr int kThreads = kGradQWarps * kWarpSize;
static_assert(kThreads == kBackwardBlockM * kQuad);

__device__ __forceinline__ WorkTile locate_rows(const BackwardParams& params, const Tiling& tiling, uint32_t block) {
  const uint32_t heads = params.sizes.q_heads;
  return params.plan.scheduler.locate(tiling, params.geometry, block / heads, block % heads);
}

// For a block of `sum_tiling`.
__device__ __forceinline__ int first_row_tile(const BackwardParams& params, const WorkTile& work, uint32_t block) {
  return block / params.sizes.q_heads - work.tile;
}

__device__ __forceinline__ uint32_t record_of_sums(const BackwardParams& params, const WorkTile& work, int first_tile) {
  return (params.plan.first_sums(first_tile) + work.tile) * params.sizes.q_heads + work.head_split;
}

// The main kernel writes only the row tiles that see a key.
template <class T>
__device__ __forceinline__ void clear_unreached_rows(const BackwardParams& params, const WorkTile& work, bool exists,
                                                     int token) {
  const Mask mask(params.geometry.band, work.sequence);
  if (row_tiles_of(mask, 0, params.plan.scheduler.tiling.tile_tokens).contains(work.tile)) return;
#pragma unroll 1
  for (int feature = 0; feature < params.sizes.key_dim; feature += 32) {
    write_split_row<T>(params.sizes, params.grad_q, Accumulator<32>{}, 0, 0.f, exists, work.sequence.batch, token,
                       work.head_split, feature);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) preprocess(const __grid_constant__ BackwardParams params) {
  const BackwardPlan& plan = params.plan;
  if (blockIdx.x == 0 && threadIdx.x == 0 && plan.scheduler.counter) *plan.scheduler.counter = 0;
  const WorkTile work = locate_rows(params, plan.row_tiling, blockIdx.x);
  if (work.entry < 0) return;
  const Sequence& sequence = work.sequence;
  const int row = threadIdx.x / kQuad, query = work.tile * kBackwardBlockM + row;
  const int token = sequence.q_first + query * params.geometry.dilation;
  const int64_t index =
      (int64_t{sequence.batch} * params.sizes.q_heads + work.head_split) * params.geometry.q_tokens + token;
  const bool exists = query < sequence.q_length;
  const float lse = exists ? params.lse[index] : -kInfinity;

  struct Vectors {
    Vector<T> out, gradient;
  };
  float delta = 0;
  stream<4>(
      threadIdx.x % kQuad * 8, exists ? params.sizes.value_dim : 0, kQuad * 8,
      [&](int feature) {
        return Vectors{{*vector_at(params.out, sequence.batch, token, work.head_split, feature)},
                       {*vector_at(params.grad_out, sequence.batch, token, work.head_split, feature)}};
      },
      [&](int, const Vectors& loaded) {
        const Floats<8> out = loaded.out.unpack(), gradient = loaded.gradient.unpack();
#pragma unroll
        for (int i = 0; i < 8; ++i) delta = fmaf(out[i], gradient[i], delta);
      });
  delta = warp_reduce(delta, kQuad);

  if (threadIdx.x % kQuad == 0) {
    if (exists && params.grad_lse) delta -= params.grad_lse[index];
    if (lse == -kInfinity) delta = 0;
    plan.row_stats[blockIdx.x].lse_log2[row] = lse == -kInfinity ? kInfinity : lse * kLog2e;
    plan.row_stats[blockIdx.x].delta[row] = delta;
    if (exists && params.deltas) params.deltas[index] = delta;
  }
  if (plan.finished_parts && work.tile == 0 && threadIdx.x == 0 && work.head_split < plan.scheduler.head_splits)
    plan.finished_parts_of(work.entry, work.head_split) = 0;
  if (plan.semaphores && threadIdx.x < kMaxGradQParts)
    plan.semaphores[kMaxGradQParts * int64_t{blockIdx.x} + threadIdx.x] = 0;
  if (sequence.k_length < plan.sum_tiling.min_keys) return clear_unreached_rows<T>(params, work, exists, token);
  if (plan.partials == DqPartials::kAlways) return;
  const uint32_t record = record_of_sums(
      params, work,
      plan.writes_grad_q() ? plan.sum_tiling.first_tiles[work.entry] : first_row_tile(params, work, blockIdx.x));
  if (plan.clearing) {
    if (threadIdx.x == 0) plan.clearing[record] = kUntouched;
    return;
  }
  const int vectors = kBackwardBlockM * plan.padded_key_dim / 4;
  float4* sums = reinterpret_cast<float4*>(plan.grad_q_sums) + int64_t{record} * vectors;
  for (int vector = threadIdx.x; vector < vectors; vector += kThreads) sums[vector] = {};
}

// The clusters of head size 256 leave four transposed parts, in which a vector is two adjacent features of two adjacent
// queries.
template <int kColumns>
__device__ __forceinline__ Accumulator<kColumns> read_transposed(const BackwardPlan& plan, uint32_t record) {
  const int query_pair = threadIdx.x % kHalfThreads / kQuad;
  Accumulator<kColumns> gradient;
#pragma unroll
  for (int vector = 0; vector < kColumns / 8; ++vector) {
    const auto& sums = part_sums<kBackwardBlockM, 4>(plan, record, threadIdx.x / kHalfThreads * 2 + vector / 8);
    const int feature_pair = vector % 8 * kQuad + threadIdx.x % kQuad;
    const float4 square = sums.vectors[query_pair / kQuad][feature_pair * kQuad + query_pair % kQuad];
    const float values[] = {square.x, square.z, square.y, square.w};
    memcpy(gradient.values + 4 * vector, values, sizeof(values));
  }
  return gradient;
}

template <class T, int kColumns>
__device__ __forceinline__ Accumulator<kColumns> sum_partials(const BackwardParams& params, const WorkTile& work,
                                                              uint32_t block) {
  const Mask mask(params.geometry.band, work.sequence);
  Accumulator<kColumns> gradient{};
  int first_partial = 2 * params.plan.first_sums(first_row_tile(params, work, block));
  for (int key_tile = 0; key_tile * kBackwardBlockNSm90 < work.sequence.k_length; ++key_tile) {
    const Range row_tiles = row_tiles_of(mask, key_tile, kBackwardBlockNSm90);
    const uint32_t record = (first_partial + work.tile - row_tiles.begin) * params.sizes.q_heads + work.head_split;
    first_partial += row_tiles.size();
    if (!row_tiles.contains(work.tile)) continue;
    const auto partial = load_raw_fragment<Fragment<T, kColumns>>(
        part_partial<kColumns>(params.plan, record, threadIdx.x / kHalfThreads));
    gradient.for_each([&](float& value, int half, int slot) { value += partial(half, slot); });
  }
  return gradient;
}

// Beside the main kernel, a sequence's blocks take its heads in the order in which that finishes them. This moves
// `work` and `block` to that order, and waits for the head.
__device__ __forceinline__ void await_head(const BackwardParams& params, WorkTile& work, uint32_t& block) {
  const BackwardPlan& plan = params.plan;
  const int heads = params.sizes.q_heads, tiles = plan.sum_tiling.tiles_of(work.sequence);
  const int index = work.tile * heads + work.head_split;
  work.head_split = index / tiles, work.tile = index % tiles;
  block += work.tile * heads + work.head_split - index;
  if (threadIdx.x == 0) {
    const int expected = kGradQHalves * plan.scheduler.listed_tiles(plan.scheduler.tiling, work.sequence);
    const int* finished = &plan.finished_parts_of(work.entry, work.head_split / plan.heads_per_item);
    while (load_acquire(finished) < expected) __nanosleep(500);
  }
  __syncthreads();
}

template <class T, int kColumns, bool kTransposed = false>
__global__ void __launch_bounds__(kThreads) postprocess(const __grid_constant__ BackwardParams params) {
  const bool overlaps = params.plan.finished_parts;
  uint32_t block = overlaps ? blockIdx.x : gridDim.x - 1 - blockIdx.x;  // the sums added to last are still in L2
  WorkTile work = locate_rows(params, params.plan.sum_tiling, block);
  if (overlaps && blockIdx.x == gridDim.x - 1) pdl_wait();  // or a later kernel could overtake the main one
  if (work.entry < 0) return;
  if (overlaps) await_head(params, work, block);
  const bool has_partials = params.plan.target_of(params.geometry.band, work.sequence) == DqTarget::kPartials;
  const uint32_t record = record_of_sums(params, work, first_row_tile(params, work, block));
  Accumulator<kColumns> gradient;
  if constexpr (kTransposed) {
    gradient = read_transposed<kColumns>(params.plan, block);
  } else if (has_partials) {
    gradient = sum_partials<T, kColumns>(params, work, block);
  } else if (params.plan.clearing && params.plan.clearing[record] == kUntouched) {
    gradient = {};
  } else {
    const auto& sums = part_sums<kColumns>(params.plan, record, threadIdx.x / kHalfThreads);
#pragma unroll
    for (int vector = 0; vector < kColumns / 8; ++vector)
      sums.read(vector, threadIdx.x / kWarpSize % 4, gradient.values + 4 * vector);
  }
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query =
        work.tile * kBackwardBlockM + warp % 4 * 16 + (kTransposed ? 2 * row_in_warp(0) + half : row_in_warp(half));
    write_split_row<T>(params.sizes, params.grad_q, gradient, half, has_partials ? 1.f : params.scale,
                       query < work.sequence.q_length, work.sequence.batch,
                       work.sequence.q_first + query * params.geometry.dilation, work.head_split, warp / 4 * kColumns);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) sum_gqa_partials(const GqaSum sum) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int row_vectors = sum.features / 8;
  if (index >= sum.rows * row_vectors) return;
  const T* first =
      static_cast<const T*>(sum.partials) + 8 * (index + index / row_vectors * row_vectors * (sum.count - 1));
  Floats<8> total{};
  stream<8>(
      0, sum.count, 1, [&](int partial) { return Vector<T>::load(first + int64_t{partial} * sum.features); },
      [&](int, const Vector<T>& vector) {
        const Floats<8> values = vector.unpack();
#pragma unroll
        for (int i = 0; i < 8; ++i) total[i] += values[i];
      });
  Vector<T>::pack(total).store(static_cast<T*>(sum.total) + 8 * index);
}

Grid row_grid(const BackwardParams& params, const Tiling& tiling) {
  return {int64_t{tiling.capacity} * params.sizes.q_heads, kThreads};
}

}  // namespace

cudaError_t launch_preprocess(const BackwardParams& params, cudaStream_t stream) {
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return launch(preprocess<T>, row_grid(params, params.plan.row_tiling), stream, params);
  });
}

cudaError_t launch_gqa_sum(const GqaSum& sum, cudaStream_t stream) {
  return with_16_bit_type(sum.dtype, [&]<class T>() {
    return launch(sum_gqa_partials<T>, {ceil_div(sum.rows * sum.features / 8, kThreads), kThreads}, stream, sum);
  });
}

cudaError_t launch_postprocess(const BackwardParams& params, bool transposed, cudaStream_t stream) {
  Grid grid = row_grid(params, params.plan.sum_tiling);
  grid.uses_pdl = params.plan.finished_parts != nullptr;
  return with_16_bit_type(params.dtype, [&]<class T>() {
    if (transposed) return launch(postprocess<T, 128, true>, grid, stream, params);
    constexpr std::array kKernels = {postprocess<T, 32>, postprocess<T, 64>, postprocess<T, 96>, postprocess<T, 128>};
    return launch(kKernels[params.plan.padded_key_dim / 64 - 1], grid, stream, params);
  });
}

}  // namespace torchweld::attention
