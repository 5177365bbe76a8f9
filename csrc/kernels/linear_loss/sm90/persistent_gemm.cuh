// The kernel that the GEMMs of the linear losses share. cluster_gemm.cuh has the tiling, the consumer warpgroups and
// the memory. The two CTAs of a cluster take 128 rows each, and each multicasts half of the right operand. In the
// producer warpgroup, warp 0 loads by TMA, and warp 1 fetches the cluster's next tile from a counter in global memory.
// A cluster that starts late, because another stream holds its SMs, therefore finds no work left.
#pragma once

#include "kernels/common/host/launch.cuh"
#include "kernels/common/host/rasterization.h"
#include "kernels/common/sm90/cluster_gemm.cuh"
#include "kernels/linear_loss/params.h"

namespace torchweld::linear_loss {

using namespace sm90::cluster_gemm;

constexpr int kBlockRows = kConsumers * kWarpgroupRows, kClusterRows = 2 * kBlockRows;

// The result is left^T right if the operands are MN-major, and left right^T if they are K-major.
struct Problem {
  sm90::TensorMap left, right;
  int rows, columns, depth;
  int swizzle_width;  // in tiles
  int* tile_counter;

  __host__ __device__ int tiles_down() const { return ceil_div(rows, kClusterRows); }
  __host__ __device__ int tiles_across() const { return ceil_div(columns, kTileColumns); }
  __device__ int steps() const { return ceil_div(depth, kBlockK); }
};

struct GemmStorage : Stages {
  TileCoord corners[2];
  sm90::Pipeline<kStages> pipeline;
  sm90::Pipeline<2> tile_pipeline;
  sm90::Barrier nearly_loaded;
  sm90::ClusterBroadcast broadcast;
};
static_assert(sizeof(GemmStorage) <= sm90::kSmemCapacity);

// The L2 swizzle groups the tiles along the axis of the smaller operand. That is hidden, which is the left one of the
// logits' GEMM and the right one of the weight gradient's.
template <bool kMnMajor>
__device__ __forceinline__ TileCoord tile_at(const Problem& problem, int index) {
  if (kMnMajor) return rasterize(index, problem.tiles_down(), problem.tiles_across(), problem.swizzle_width);
  const TileCoord transposed = rasterize(index, problem.tiles_across(), problem.tiles_down(), problem.swizzle_width);
  return {transposed.column, transposed.row};
}

template <bool kMnMajor>
__device__ __forceinline__ void schedule_tiles(const Problem& problem, GemmStorage& smem) {
  const auto fetch_next = [&] { return atomicAdd(problem.tile_counter, 1); };
  for (uint32_t iteration = 0;; ++iteration) {
    if (iteration > 0) smem.nearly_loaded.wait(iteration - 1);
    const int index = uniform(lane_index() == 0 ? smem.broadcast.send(iteration, fetch_next) : 0);
    const bool exists = index < problem.tiles_down() * problem.tiles_across();
    const TileCoord tile = tile_at<kMnMajor>(problem, exists ? index : 0);
    const int row = tile.row * kClusterRows + sm90::cluster_rank() * kBlockRows;
    sm90::Barrier& full_barrier = smem.tile_pipeline.acquire(iteration);
    if (lane_index() == 0)
      smem.corners[smem.tile_pipeline.stage(iteration)] = {row, exists ? tile.column * kTileColumns : -1};
    full_barrier.arrive();
    if (!exists) return;
  }
}

// Calls `visit(first row, first column)` for this block's tiles.
template <class Visit>
__device__ __forceinline__ void for_each_tile(GemmStorage& smem, const Visit& visit) {
  for (uint32_t iteration = 0;; ++iteration) {
    const TileCoord& corner = smem.corners[smem.tile_pipeline.wait(iteration)];
    const int row = uniform(corner.row), column = uniform(corner.column);
    smem.tile_pipeline.release(iteration);
    if (column < 0) return;
    visit(row, column);
  }
}

template <bool kMnMajor>
__device__ __forceinline__ void load_tiles(const Problem& problem, GemmStorage& smem) {
  const sm90::TmaView left(problem.left, {0, 0, problem.left.axis_length});
  const sm90::TmaView right(problem.right, {0, 0, problem.right.axis_length});
  // A tile that is fetched sooner would be kept from idle CTAs, and one that is fetched later would come too late.
  const int early_steps = max(0, problem.steps() - 2 * kStages);
  uint32_t iteration = 0;
  for_each_tile(smem, [&](int row, int column) {
    for (int step = 0; step < problem.steps(); ++step) {
      smem.nearly_loaded.arrive(step == early_steps && lane_index() == 0);
      const uint32_t stage = smem.pipeline.stage(iteration);
      sm90::Barrier& full_barrier = smem.pipeline.acquire(iteration++);
      if (sm90::elect_one()) {
        const int own = sm90::cluster_rank() * kSubtiles / 2, depth = step * kBlockK;
        full_barrier.arrive_expect_tx((kConsumers + kSubtiles) * sizeof(OperandBlock));
        // A K-major box has two blocks, and an MN-major one has one.
#pragma unroll
        for (int box = 0; box < (kMnMajor ? 2 : 1); ++box) {
          const int across = column + (own + box) * kSubtileColumns, down = row + box * kWarpgroupRows;
          right.multicast_box(smem.right[stage][own + box].address(), kMnMajor ? depth : across, 0,
                              kMnMajor ? across : depth, full_barrier);
          left.load_box(smem.left[stage][box].address(), kMnMajor ? depth : down, 0, kMnMajor ? down : depth,
                        full_barrier);
        }
      }
      __syncwarp();
    }
  });
}

// `Writer` is made from `Params` and a warp's two staging buffers. Its `start(row, column, subtiles)` gets the corner
// of the warp's part of a finished tile, and its `write` is the epilogue that cluster_gemm.cuh calls.
template <bool kMnMajor, class Writer, class Params>
__global__ void __launch_bounds__(kThreads, 1)
    persistent_gemm(const __grid_constant__ Problem problem, const __grid_constant__ Params params) {
  GemmStorage& smem = dynamic_smem<GemmStorage>();
  if (threadIdx.x == 0) {
    init_pipeline(smem.pipeline, 1);
    smem.tile_pipeline.init(1 + kConsumerWarps, 1);
    smem.nearly_loaded.init(1);
    smem.broadcast.init();
  }
  sm90::sync_after_barrier_init();
  sm90::cluster_sync();

  const int group = warpgroup_index() - 1, warp = uniform(warp_in_warpgroup());
  if (group < 0) {
    sm90::warpgroup_reg_dealloc<24>();
    if (warp == 0) {
      load_tiles<kMnMajor>(problem, smem);
    } else if (warp == 1) {
      schedule_tiles<kMnMajor>(problem, smem);
    }
    sm90::cluster_sync();
  } else {
    sm90::warpgroup_reg_alloc<240>();
    Consumer<bfloat16, kMnMajor, kMnMajor> consumer(smem, smem.pipeline, group);
    Writer writer(params, smem.staging[group][0][warp], smem.staging[group][1][warp]);
    for_each_tile(smem, [&](int row, int column) {
      row += group * kWarpgroupRows;
      if (row >= problem.rows) return consumer.skip_tile(problem.steps());
      consumer.mainloop(problem.steps(), ceil_div(problem.columns - column, kSubtileColumns), writer);
      writer.start(row + warp * kSubtileRows, column, consumer.subtiles);
    });
    consumer.write_rest(writer);
    sm90::cluster_sync();
  }
}

// `problem` lacks its tensor maps, and has a depth above 0.
template <bool kMnMajor, class Writer, class Params>
cudaError_t launch_persistent_gemm(Problem problem, const Matrix& left, const Matrix& right, const Params& params,
                                   cudaStream_t stream) {
  static_assert(kTileColumns / 2 == kBlockRows, "one size of box serves both operands");
  const auto make_map = [&](sm90::TensorMap& map, const Matrix& matrix, int size) {
    const sm90::HeadShape shape{kMnMajor ? problem.depth : size, 1, kMnMajor ? size : problem.depth};
    return sm90::make_tensor_map(map, {matrix.data, 0, matrix.row_stride, 0}, shape, {kMnMajor ? kBlockK : kBlockRows});
  };
  TORCHWELD_TRY(make_map(problem.left, left, problem.rows));
  TORCHWELD_TRY(make_map(problem.right, right, problem.columns));
  TORCHWELD_TRY(cudaMemsetAsync(problem.tile_counter, 0, sizeof(int), stream));
  const int clusters = std::min(params.gpu.num_sms / 2, problem.tiles_down() * problem.tiles_across());
  return launch(persistent_gemm<kMnMajor, Writer, Params>, {2 * clusters, kThreads, sizeof(GemmStorage), 2}, stream,
                problem, params);
}

}  // namespace torchweld::linear_loss
