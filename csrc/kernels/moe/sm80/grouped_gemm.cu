// The grouped GEMMs by mma.sync.
//
// Tiling:  a block computes one tile of 128 x 128, in K steps of 64.
// Roles:   each of its four warps copies a quarter of both operands by cp.async, and computes 32 rows.
// Memory:  two stages of 16 + 16 KB, which also serve as staging for the epilogue.
#include "kernels/common/mma/warp_gemm.cuh"
#include "kernels/moe/epilogue.cuh"
#include "kernels/moe/sm80/gather.cuh"
#include "kernels/moe/tile_scheduler.h"

namespace torchweld::moe {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kSubtiles = 2, kTileColumns = kSubtiles * kBlockK;
constexpr int kMmasM = kBlockM / kWarps / kSubtileRows;  // the MMAs that cover a warp's rows

template <bool kTransposed>
using OperandTile = std::conditional_t<kTransposed, Tile<kBlockK, kBlockM>, Tile<kBlockM, kBlockK>>;

template <Gemm kGemm, bool kTransposed>
union SharedStorage {
  struct {
    OperandTile<sums_rows(kGemm)> left;
    OperandTile<right_is_transposed(kGemm, kTransposed)> right;
  } stages[2];
  Staging staging[kWarps][kMmasM][2];
};

// Here either operand can be gathered, so a transposed result only needs them swapped.
template <Gemm kGemm, bool kTransposed>
struct Operands {
  static constexpr bool kSwapped = sums_rows(kGemm) && kTransposed;
  const GemmParams& params;
  const Matrix& left = kSwapped ? params.right : params.left;
  const Matrix& right = kSwapped ? params.left : params.right;
  const int* left_tokens = gathers(kGemm) && !kSwapped ? params.routing.token_of_row : nullptr;
  const int* right_tokens = kSwapped ? params.routing.token_of_row : nullptr;

  __host__ __device__ int columns() const { return kSwapped ? right.columns : params.columns; }
  __host__ __device__ TileScheduler scheduler() const {
    return {params.routing, sums_rows(kGemm), left.columns, columns(), kTileColumns / kSubtilesPerOutput<kGemm>};
  }
};

// Copies a warp's share of each step: 32 rows of a tile, or 16 rows of both swizzle atoms of a transposed one.
template <Gemm kGemm, bool kTransposed>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Operands<kGemm, kTransposed>& operands, const WorkTile& work, int warp)
      : operands_(operands), work_(work), warp_(warp), left_rows_(left_rows(0)), right_rows_(right_rows(0)) {}

  template <class Stage>
  __device__ __forceinline__ void load(Stage& stage, int step) {
    const Matrix &left = operands_.left, &right = operands_.right;
    copy(stage.left, left_rows_, left.data, left, step, [&](int atom) { return work_.feature + atom * kBlockK; });
    copy(stage.right, right_rows_, right.data + work_.range.expert * right.expert_stride, right, step,
         [&](int atom) { return right_column(atom); });
    cp_async_commit();
    if (sums_rows(kGemm)) left_rows_ = left_rows(step + 1);
    if (kRightTransposed) right_rows_ = right_rows(step + 1);
  }

 private:
  static constexpr bool kRightTransposed = right_is_transposed(kGemm, kTransposed);
  static constexpr int kSummedRows = kBlockK / kWarps;

  // Where a subtile starts in the right operand.
  __device__ __forceinline__ int right_column(int subtile) const {
    return kGemm == Gemm::kActivation ? operands_.params.gate_up_column(work_.column, subtile)
                                      : work_.column + subtile * kBlockK;
  }

  __device__ __forceinline__ RowList of_range(const int* tokens, int first) const {
    return {tokens, work_.range.first + first, work_.range.rows - first};
  }

  __device__ __forceinline__ RowList left_rows(int step) const {
    return of_range(operands_.left_tokens, sums_rows(kGemm) ? step * kBlockK + warp_ * kSummedRows : warp_ * kWarpSize);
  }

  __device__ __forceinline__ RowList right_rows(int step) const {
    const int summed = step * kBlockK + warp_ * kSummedRows;
    if (sums_rows(kGemm)) return of_range(operands_.right_tokens, summed);
    const int first = kRightTransposed ? summed : right_column(warp_ / 2) + warp_ % 2 * kWarpSize;
    return {nullptr, first, operands_.right.rows - first};
  }

  template <class AnyTile, class ColumnOfAtom>
  __device__ __forceinline__ void copy(AnyTile& tile, const RowList& rows, const uint16_t* data, const Matrix& matrix,
                                       int step, const ColumnOfAtom& column_of_atom) const {
    constexpr int kRows = AnyTile::kRows / kWarps;
#pragma unroll
    for (int atom = 0; atom < AnyTile::kAtoms; ++atom) {
      rows.copy<kRows>(tile.atom(atom).address() + warp_ * kRows * AnyTile::kRowBytes, data, matrix,
                       AnyTile::kAtoms == 1 ? step * kBlockK : column_of_atom(atom));
    }
  }

  const Operands<kGemm, kTransposed>& operands_;
  const WorkTile& work_;
  const int warp_;
  RowList left_rows_, right_rows_;
};

// Unlike `warp_gemm`, this uses each 16 x 16 block of the right operand for several MMAs.
template <class T, class Left, class Right>
__device__ __forceinline__ void gemm_warp_tile(Accumulator<kTileColumns> (&sums)[kMmasM], const Left& left,
                                               const Right& right) {
#pragma unroll
  for (int step = 0; step < kBlockK / 16; ++step) {
    uint32_t lefts[kMmasM][4];
#pragma unroll
    for (int m = 0; m < kMmasM; ++m) load_operand<false>(lefts[m], left, m * kSubtileRows, step);
#pragma unroll
    for (int column = 0; column < kTileColumns; column += 16) {
      uint32_t rights[4];
      load_operand<true>(rights, right, column, step);
#pragma unroll
      for (int m = 0; m < kMmasM; ++m) {
        mma<T>(sums[m].values + column / 2, lefts[m], rights[0], rights[1]);
        mma<T>(sums[m].values + column / 2 + 4, lefts[m], rights[2], rights[3]);
      }
    }
  }
}

template <class T, Gemm kGemm, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 2) grouped_gemm_sm80(const __grid_constant__ GemmParams params) {
  constexpr bool kRightTransposed = right_is_transposed(kGemm, kTransposed);
  auto& smem = dynamic_smem<SharedStorage<kGemm, kTransposed>>();
  const Operands<kGemm, kTransposed> operands{params};
  const int tile_index = blockIdx.x / 2, row_blocks = params.routing.summary->row_blocks;
  if (operands.scheduler().is_skipped(tile_index, row_blocks)) return;
  const WorkTile work = operands.scheduler().work(tile_index, row_blocks, blockIdx.x % 2);
  if (work.height == 0) return;

  const int warp = threadIdx.x / kWarpSize, above = warp * kMmasM * kSubtileRows;
  Loader<kGemm, kTransposed> loader(operands, work, warp);
  Accumulator<kTileColumns> sums[kMmasM] = {};
  if (work.steps > 0) loader.load(smem.stages[0], 0);
  for (int step = 0; step < work.steps; ++step) {
    cp_async_wait<0>();
    __syncthreads();
    if (step + 1 < work.steps) loader.load(smem.stages[(step + 1) % 2], step + 1);
    if (above >= work.height) continue;
    const auto& [left, right] = smem.stages[step % 2];
    gemm_warp_tile<T>(sums, TileOperand<OperandTile<sums_rows(kGemm)>, sums_rows(kGemm)>{left, above},
                      TileOperand<OperandTile<kRightTransposed>, kRightTransposed>{right, 0});
  }
  __syncthreads();

  auto& staging = smem.staging[warp];
  Epilogue<T, kGemm> epilogues[kMmasM] = {{params, staging[0][0], staging[0][1]},
                                          {params, staging[1][0], staging[1][1]}};
  constexpr int kPerOutput = kSubtilesPerOutput<kGemm>;
#pragma unroll
  for (int output = 0; output < kSubtiles / kPerOutput; ++output) {
    const auto place = [&](int m) {
      const int row = above + m * kSubtileRows;
      return Place{work.range.expert, (sums_rows(kGemm) ? work.feature : work.range.first) + row, work.height - row,
                   work.column + output * kBlockK};
    };
    if (place(0).column >= operands.columns()) return;
#pragma unroll
    for (int m = 0; m < kMmasM; ++m) epilogues[m].prepare(place(m));
#pragma unroll
    for (int m = 0; m < kMmasM; ++m) {
      Subtile<T> subtiles[kPerOutput];
#pragma unroll
      for (int index = 0; index < kPerOutput; ++index) subtiles[index] = subtile_of<T>(sums[m], output + index);
#pragma unroll 1
      for (int piece = 0; piece < kEarlyPieces<kGemm>; ++piece) epilogues[m].run_early_piece(place(m), subtiles, piece);
      epilogues[m].write(place(m), subtiles);
    }
  }
}

}  // namespace

cudaError_t launch_gemm_sm80(const GemmParams& params, cudaStream_t stream) {
  return with_variant(params, [&]<class T, Gemm kGemm, bool kTransposed>() {
    const int64_t clusters =
        Operands<kGemm, kTransposed>{params}.scheduler().cluster_tiles(params.routing.max_row_blocks);
    return launch(grouped_gemm_sm80<T, kGemm, kTransposed>,
                  {2 * clusters, kThreads, sizeof(SharedStorage<kGemm, kTransposed>)}, stream, params);
  });
}

}  // namespace torchweld::moe
