// Joins the pieces of split requests, weighting each by its lse, and asserts that no worker met a bad index.
//
// Tiling:  a warp for 256 columns of a row. Where that would leave warps idle, as for one long request, a warp takes 32
//          columns and its eight quads share the pieces.
#include <cassert>

#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/mla_decode/params.h"

namespace torchweld::mla_decode {
namespace {

constexpr int kWarps = kMostWorkers / kWarpSize, kBlocksInSm = 3;

struct Merged {
  float origin = -kInfinity, weight = 0;
  Floats<8> sums{};

  __device__ __forceinline__ void add(const Merged& other) {
    const float top = fmaxf(origin, other.origin);
    const auto factor = [&](float from) { return from == -kInfinity ? 0.f : fast_exp2(from - top); };
    const float mine = factor(origin), theirs = factor(other.origin);
    origin = top;
    weight = weight * mine + other.weight * theirs;
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = sums[i] * mine + other.sums[i] * theirs;
  }
};

template <class T>
__device__ __forceinline__ void merge_row(const Params& params, int worker, const Report& report, int row, int column,
                                          int team) {
  struct Partial {
    Vector<T> out;
    float lse;
  };
  const bool exists = column < params.value_dim;
  Merged merged;
  stream<8>(
      worker + lane_index() / team, exists ? report.last_worker + 1 : 0, kWarpSize / team,
      [&](int from) {
        const int64_t index = int64_t{Piece::slot(from, from == worker)} * params.rows() + row;
        return Partial{
            Vector<T>::load(static_cast<const T*>(params.plan.partial_out) + index * params.value_dim + column),
            params.plan.partial_lse[index]};
      },
      [&](int, const Partial& partial) { merged.add({partial.lse, 1, partial.out.unpack()}); });
  for (int distance = team; distance < kWarpSize; distance *= 2) merged.add(shuffle_xor(merged, distance));
  if (!exists || lane_index() >= team) return;

#pragma unroll
  for (float& sum : merged.sums.values) sum *= merged.weight == 0 ? 0.f : fast_reciprocal(merged.weight);
  const int64_t index = int64_t{report.split_request} * params.rows() + row;
  Vector<T>::pack(merged.sums).store(static_cast<T*>(params.out) + index * params.value_dim + column);
  if (column == 0)
    params.lse[params.lse_index(report.split_request, row)] = (merged.origin + log2f(merged.weight)) * kLn2;
}

template <class T>
__global__ void __launch_bounds__(kMostWorkers, kBlocksInSm) merge(const __grid_constant__ Params params) {
  __shared__ Report reports[kMostWorkers];
  __shared__ uint32_t splitters[kWarps];  // a bit for each worker that began a split request
  await_previous_kernel();
  const Report mine = threadIdx.x < params.plan.workers ? params.plan.reports[threadIdx.x] : Report{-1};
  if (blockIdx.x == 0) {
    assert((threadIdx.x > 0 || !mine.met_bad_length) &&
           "cache_seqlens must be between 0 and the tokens of a table row");
    assert(!mine.met_bad_page && "block_table must name pages of kv_cache");
  }
  reports[threadIdx.x] = mine;
  splitters[threadIdx.x / kWarpSize] = __ballot_sync(kWholeWarp, mine.split_request >= 0);
  const int64_t rows = int64_t{__syncthreads_count(mine.split_request >= 0)} * params.rows();

  const int warps = gridDim.x * kWarps;
  const int team = rows * ceil_div(params.value_dim, 8 * kQuad) <= 2 * warps ? kQuad : kWarpSize;
  const int jobs_in_row = ceil_div(params.value_dim, 8 * team);
  for (int64_t job = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x; job < rows * jobs_in_row; job += warps) {
    int rank = job / jobs_in_row / params.rows(), word = 0;
    for (; rank >= __popc(splitters[word]); ++word) rank -= __popc(splitters[word]);
    const bool is_it =
        splitters[word] >> lane_index() & 1 && __popc(splitters[word] << (31 - lane_index())) == rank + 1;
    const int worker = word * kWarpSize + __ffs(__ballot_sync(kWholeWarp, is_it)) - 1;
    merge_row<T>(params, worker, reports[worker], job / jobs_in_row % params.rows(),
                 8 * (job % jobs_in_row * team + lane_index() % team), team);
  }
}

}  // namespace

cudaError_t launch_merge(const Params& params, cudaStream_t stream) {
  const Grid grid{.blocks = kBlocksInSm * params.gpu.multiprocessors, .threads = kMostWorkers, .starts_early = true};
  return with_16_bit_type(params.dtype, [&]<class T>() { return launch(merge<T>, grid, stream, params); });
}

}  // namespace torchweld::mla_decode
