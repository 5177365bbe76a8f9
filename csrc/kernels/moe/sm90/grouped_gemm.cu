// The grouped GEMMs on Hopper. cluster_gemm.cuh has the tiling, the consumer warpgroups and the memory. The producer
// warpgroup has these roles:
//
// warp 0         fetches the cluster's next tile when the current one is nearly loaded, and lists that tile's tokens
// warp 1         loads by TMA. Where both CTAs need the same right operand, each multicasts half of it.
// warps 2 and 3  gather tokens by cp.async, each for one consumer warpgroup
#include "kernels/common/sm90/cluster_gemm.cuh"
#include "kernels/moe/epilogue.cuh"
#include "kernels/moe/sm90/listed_rows.cuh"
#include "kernels/moe/tile_scheduler.h"

namespace torchweld::moe {
namespace {

using namespace sm90;
using namespace sm90::cluster_gemm;

constexpr int kListed = 256;  // tokens at a time

struct SharedStorage : Stages {
  ListedRows tokens[2][kListed / kBlockK];
  WorkTile work_tiles[2];
  Pipeline<kStages> pipeline;
  Pipeline<2> work_pipeline, token_pipeline;
  Barrier nearly_loaded;
  ClusterBroadcast broadcast;
};
static_assert(sizeof(SharedStorage) <= kSmemCapacity && kBlockK == cluster_gemm::kBlockK);

struct Maps {
  TensorMap left, right;
};

template <Gemm kGemm>
__host__ __device__ TileScheduler scheduler_of(const GemmParams& params) {
  return {params.routing, sums_rows(kGemm), params.left.columns, params.columns,
          kTileColumns / kSubtilesPerOutput<kGemm>};
}

// A gathering warp cannot read its own tokens: each load would wait behind all the copies that it has in flight.
template <Gemm kGemm>
__device__ __forceinline__ void list_tokens(const GemmParams& params, const RowRange& range, SharedStorage& smem,
                                            uint32_t& iteration) {
  constexpr int kPerLane = (sums_rows(kGemm) ? kListed : kBlockM) / kWarpSize;
  for (int first = 0; first < (sums_rows(kGemm) ? range.rows : 1); first += kListed, ++iteration) {
    int tokens[kPerLane];
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      const int row = first + index * kWarpSize + lane_index();
      tokens[index] = row < range.rows ? params.routing.token_of_row[range.first + row] : -1;
    }
    Barrier& full_barrier = smem.token_pipeline.acquire(iteration);
#pragma unroll
    for (int index = 0; index < kPerLane; ++index) {
      smem.tokens[smem.token_pipeline.stage(iteration)][index / 2].set(index % 2 * kWarpSize + lane_index(),
                                                                       tokens[index], params.left);
    }
    full_barrier.arrive();
  }
}

template <Gemm kGemm>
__device__ __forceinline__ void run_scheduler(const GemmParams& params, SharedStorage& smem) {
  const TileScheduler scheduler = scheduler_of<kGemm>(params);
  const int row_blocks = params.routing.summary->row_blocks;
  const auto fetch_next = [&] {
    int tile_index;
    do {
      tile_index = atomicAdd(params.tile_counter, 1);
    } while (scheduler.is_skipped(tile_index, row_blocks));
    return tile_index;
  };
  uint32_t list_iteration = 0;
  for (uint32_t iteration = 0;; ++iteration) {
    if (iteration > 0) smem.nearly_loaded.wait(iteration - 1);
    const WorkTile work = scheduler.work(uniform(lane_index() == 0 ? smem.broadcast.send(iteration, fetch_next) : 0),
                                         row_blocks, cluster_rank());
    Barrier& full_barrier = smem.work_pipeline.acquire(iteration);
    if (lane_index() == 0) smem.work_tiles[smem.work_pipeline.stage(iteration)] = work;
    full_barrier.arrive();
    if (work.steps < 0) return;
    if (gathers(kGemm)) list_tokens<kGemm>(params, work.range, smem, list_iteration);
  }
}

template <class Visit>
__device__ __forceinline__ void for_each_work_tile(SharedStorage& smem, const Visit& visit) {
  for (uint32_t iteration = 0;; ++iteration) {
    const WorkTile& fetched = smem.work_tiles[smem.work_pipeline.wait(iteration)];
    const WorkTile work{{uniform(fetched.range.expert), uniform(fetched.range.first), uniform(fetched.range.rows)},
                        uniform(fetched.feature),
                        uniform(fetched.height),
                        uniform(fetched.column),
                        uniform(fetched.steps),
                        uniform(fetched.shares_right)};
    smem.work_pipeline.release(iteration);
    if (work.steps < 0) return;
    visit(work);
  }
}

template <Gemm kGemm, bool kRightTransposed>
__device__ __forceinline__ void load_boxes(const GemmParams& params, const Maps& maps, SharedStorage& smem) {
  uint32_t iteration = 0;
  for_each_work_tile(smem, [&](const WorkTile& work) {
    const TokenSpan rows{0, work.range.first, work.range.rows};
    const TmaView left(maps.left, rows);
    const TmaView right(maps.right, sums_rows(kGemm) ? rows : TokenSpan{work.range.expert, 0, maps.right.axis_length});
    const int left_boxes = gathers(kGemm) ? 0 : ceil_div(work.height, kWarpgroupRows);
    const int right_boxes = work.shares_right || work.height > 0 ? kSubtiles : 0;
    const int first_box = work.shares_right ? cluster_rank() : 0, box_step = work.shares_right ? 2 : 1;
    const uint16_t blocks = work.shares_right ? 0b11 : 1 << cluster_rank();

    const auto load_step = [&](int step) {
      const uint32_t stage = smem.pipeline.stage(iteration);
      Barrier& full_barrier = smem.pipeline.acquire(iteration++);
      if (!elect_one()) return;
      full_barrier.arrive_expect_tx((left_boxes + right_boxes) * sizeof(OperandBlock));
#pragma unroll 1
      for (int box = first_box; box < right_boxes; box += box_step) {
        const int depth = step * kBlockK;
        const int column = kGemm == Gemm::kActivation ? params.gate_up_column(work.column + box / 2 * kBlockK, box % 2)
                                                      : work.column + box * kBlockK;
        right.multicast_box(smem.right[stage][box].address(), kRightTransposed ? depth : column, 0,
                            kRightTransposed ? column : depth, full_barrier, blocks);
      }
#pragma unroll 1
      for (int box = 0; box < left_boxes; ++box) {
        left.load(smem.left[stage][box], box * kWarpgroupRows, 0, full_barrier, step * kBlockK);
      }
    };
    // A tile that is fetched sooner would be kept from idle CTAs, and one that is fetched later would come too late.
    const int early_steps = max(0, work.steps - 2 * kStages);
    for (int step = 0; step <= work.steps; ++step) {
      smem.nearly_loaded.arrive(step == early_steps && lane_index() == 0);
      if (step < work.steps) load_step(step);
      __syncwarp();
    }
  });
}

template <Gemm kGemm>
__device__ __forceinline__ void gather(const GemmParams& params, SharedStorage& smem, int group) {
  constexpr bool kSumsRows = sums_rows(kGemm);
  const int above = group * kWarpgroupRows;
  uint32_t iteration = 0, list_iteration = 0;
  for_each_work_tile(smem, [&](const WorkTile& work) {
    ListedRows::OfLane rows;
    for (int step = 0; step < work.steps; ++step, ++iteration) {
      if (kSumsRows || step == 0) {
        const int first = kSumsRows ? step * kBlockK % kListed : above;
        rows = smem.tokens[smem.token_pipeline.wait(list_iteration)][first / kBlockK].of_lane();
        if (!kSumsRows || first + kBlockK == kListed || step + 1 == work.steps)
          smem.token_pipeline.release(list_iteration++);
      }
      Barrier& full_barrier = smem.pipeline.acquire(iteration);
      if (above < work.height) {
        const uint32_t destination = smem.left[smem.pipeline.stage(iteration)][group].address();
        const int column = kSumsRows ? work.feature + above : step * kBlockK;
        rows.copy(destination, params.left, column);
      }
      full_barrier.cp_async_arrive();
    }
  });
}

template <class T, Gemm kGemm, bool kTransposed>
class Writer {
 public:
  // Where the epilogue has pieces, `prepare` is the first.
  static constexpr int kPieces = kEarlyPieces<kGemm> == 0 ? 1 : kEarlyPieces<kGemm> + 2;

  __device__ __forceinline__ Writer(const GemmParams& params, SharedStorage& smem, int group)
      : params_(params),
        staging_(smem.staging[group]),
        group_(group),
        warp_(uniform(warp_in_warpgroup())),
        epilogue_(params, staging_[0][warp_], staging_[1][warp_]) {}

  // These come before and after a tile's main loop.
  __device__ __forceinline__ void expect(const WorkTile& work) const { epilogue_.prefetch(first_place(work)); }
  __device__ __forceinline__ void start(const WorkTile& work) {
    place_ = first_place(work);
    if (kPieces == 1) epilogue_.prepare(place_);
  }

  __device__ __forceinline__ bool run_early_piece(Subtile<T>* subtiles) {
    if (piece_ + 1 == kPieces) return false;
    piece_ == 0 ? epilogue_.prepare(place_) : epilogue_.run_early_piece(place_, subtiles, piece_ - 1);
    ++piece_;
    return true;
  }

  __device__ __forceinline__ void write(Subtile<T>* subtiles, bool more) {
    if constexpr (sums_rows(kGemm) && kTransposed) {
      write_transposed(subtiles[0]);
    } else {
      epilogue_.write(place_, subtiles);
      piece_ = 0;
      place_.column += kBlockK;
      if (more && kPieces == 1) epilogue_.prepare(place_);
    }
  }

 private:
  __device__ __forceinline__ Place first_place(const WorkTile& work) const {
    const int above = group_ * kWarpgroupRows, in_group = warp_ * kSubtileRows;
    if constexpr (sums_rows(kGemm) && kTransposed) {
      return {work.range.expert, work.column + in_group, params_.columns - work.column - in_group,
              work.feature + above};
    } else {
      return {work.range.expert, (sums_rows(kGemm) ? work.feature : work.range.first) + above + in_group,
              work.height - above - in_group, work.column};
    }
  }

  // The four warps' staging makes one 64 x 64 block. Two such buffers alternate, so one barrier is enough.
  __device__ __forceinline__ void write_transposed(const Subtile<T>& subtile) {
    Staging* block = staging_[blocks_written_++ % 2];
    store_fragment<true>(subtile, reinterpret_cast<OperandBlock&>(*block), warp_ * kSubtileRows);
    sync_warpgroups(1 + group_, 1);
    place_.in_own_expert(params_.result).write(block[warp_]);
    place_.row += kBlockK;
    place_.rows -= kBlockK;
  }

  const GemmParams& params_;
  Staging (&staging_)[2][kWarpgroupWarps];
  const int group_, warp_;
  Epilogue<T, kGemm> epilogue_;
  uint32_t blocks_written_ = 0;
  int piece_ = 0;
  Place place_ = {};
};

template <class T, Gemm kGemm, bool kTransposed>
__device__ __forceinline__ void consume(const GemmParams& params, SharedStorage& smem, int group) {
  Writer<T, kGemm, kTransposed> writer(params, smem, group);
  Consumer<T, sums_rows(kGemm), right_is_transposed(kGemm, kTransposed), kSubtilesPerOutput<kGemm>,
           decltype(writer)::kPieces>
      consumer(smem, smem.pipeline, group);
  for_each_work_tile(smem, [&](const WorkTile& work) {
    if (group * kWarpgroupRows >= work.height) return consumer.skip_tile(work.steps);
    writer.expect(work);
    consumer.template mainloop<gathers(kGemm)>(work.steps, ceil_div(params.columns - work.column, kBlockK), writer);
    writer.start(work);
  });
  consumer.write_rest(writer);
}

template <class T, Gemm kGemm, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_gemm_sm90(const __grid_constant__ GemmParams params, const __grid_constant__ Maps maps) {
  constexpr int kGatherWarps = gathers(kGemm) ? kConsumers : 0;
  SharedStorage& smem = dynamic_smem<SharedStorage>();
  if (threadIdx.x == 0) {
    init_pipeline(smem.pipeline, 1 + kGatherWarps * kWarpSize);
    smem.work_pipeline.init(1 + kGatherWarps + kConsumerWarps, 1);
    smem.token_pipeline.init(kConsumers, 1);
    smem.nearly_loaded.init(1);
    smem.broadcast.init();
  }
  sync_after_barrier_init();
  cluster_sync();

  if (const int warpgroup = warpgroup_index(); warpgroup == 0) {
    warpgroup_reg_dealloc<40>();
    const int warp = uniform(warp_in_warpgroup());
    if (warp == 0) {
      run_scheduler<kGemm>(params, smem);
    } else if (warp == 1) {
      load_boxes<kGemm, right_is_transposed(kGemm, kTransposed)>(params, maps, smem);
    } else if constexpr (gathers(kGemm)) {
      gather<kGemm>(params, smem, warp - 2);
    }
    cluster_sync();
  } else {
    warpgroup_reg_alloc<232>();
    consume<T, kGemm, kTransposed>(params, smem, warpgroup - 1);
    cluster_sync();
  }
}

cudaError_t make_map(TensorMap& map, const Matrix& matrix) {
  return make_tensor_map(map, {matrix.data, matrix.expert_stride, matrix.row_stride, 0},
                         {matrix.rows, 1, matrix.columns}, {kBlockK});
}

}  // namespace

cudaError_t launch_gemm_sm90(const GemmParams& params, cudaStream_t stream) {
  Maps maps{};
  if (!gathers(params.gemm)) TORCHWELD_TRY(make_map(maps.left, params.left));
  TORCHWELD_TRY(make_map(maps.right, params.right));
  return with_variant(params, [&]<class T, Gemm kGemm, bool kTransposed>() {
    const int clusters =
        std::min(params.num_sms / 2, scheduler_of<kGemm>(params).cluster_tiles(params.routing.max_row_blocks));
    return launch(grouped_gemm_sm90<T, kGemm, kTransposed>, {2 * clusters, kThreads, sizeof(SharedStorage), 2}, stream,
                  params, maps);
  });
}

}  // namespace torchweld::moe
