// Paged MLA decoding by mma.sync, for Ampere and everything later.
//
// Tiling:  a block takes 16, 32 or 64 rows, and streams its run in stages of 32 tokens.
// Roles:   two or four warps share 16 rows. Each holds a part of the queries' features in registers and a part of the
//          result's columns; they add their partial scores through shared memory, and each takes the softmax.
// Memory:  stages of 36 KB at 576/512, from two on a consumer GPU up to five, and 2 KB of scores for each warp.
#include "kernels/common/warp_gemm.cuh"
#include "kernels/mla_decode/block.cuh"

namespace torchweld::mla_decode {
namespace {

constexpr int kKeys = 32, kMostStages = 5;

template <class T, int kValueDim, int kRows>
class Decoder {
  static constexpr int kTeam = kRows == 64 ? 2 : 4, kWarps = kRows / 16 * kTeam;
  static constexpr int kDepth = (kValueDim + 64) / kTeam, kColumns = kValueDim / kTeam;
  using Scores = Accumulator<kKeys>;

 public:
  static constexpr int kThreads = kWarps * kWarpSize;
  using Stage = Tile<kKeys, kValueDim + 64>;

  // The stages follow it.
  struct alignas(Stage) Shared {
    float4 scores[kWarps][kKeys / 8][kWarpSize];
    Run run;
  };

  __device__ __forceinline__ Decoder(const Params& params, int stages)
      : params_(params), shared_(dynamic_shared<Shared>()), block_(params, shared_.run), stages_(stages) {}

  __device__ __forceinline__ void run() {
    let_next_kernel_start();
    if (warp() == 0) block_.find_run();
    __syncthreads();
    block_.for_each_piece([&](const Piece& piece) { compute(piece); });
  }

 private:
  static constexpr int kRowsOfThread = kKeys * 8 / kThreads;

  __device__ __forceinline__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ __forceinline__ static int warp_row() { return warp() / kTeam * 16; }
  __device__ __forceinline__ static int member() { return warp() % kTeam; }
  __device__ __forceinline__ static int copied_row(int index) { return (index * kThreads + threadIdx.x) / 8; }
  __device__ __forceinline__ Stage& stage(int index) const { return reinterpret_cast<Stage*>(&shared_ + 1)[index]; }

  __device__ __forceinline__ Fragment<T, kDepth> load_queries(const Piece& piece) const {
    Fragment<T, kDepth> queries;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* row = reinterpret_cast<const uint32_t*>(block_.query_row(piece, warp_row() + row_in_warp(half)));
#pragma unroll
      for (int eight = 0; eight < kDepth / 8; ++eight) {
        const int feature = member() * kDepth + 8 * eight + first_column();
        queries.pairs[2 * eight + half] = row && feature < params_.key_dim ? __ldg(row + feature / 2) : 0;
      }
    }
    return queries;
  }

  // Pages are looked up a step before their rows are copied.
  __device__ __forceinline__ void look_up(const Piece& piece, int token) {
#pragma unroll
    for (int index = 0; index < kRowsOfThread; ++index)
      entries_[index] = block_.entry_for(piece, token + copied_row(index));
  }

  __device__ __forceinline__ void start_copy(const Piece& piece, int token, int end, int stage_index) {
    if (token < end) {
#pragma unroll
      for (int index = 0; index < kRowsOfThread; ++index)
        copy_row(params_, stage(stage_index), copied_row(index),
                 block_.cached_row(piece, token + copied_row(index), entries_[index]));
    }
    commit_copies();
    look_up(piece, token + kKeys);
  }

  __device__ __forceinline__ void await_stage() const {
    static_assert(kMostStages == 5);
    stages_ == 2   ? wait_for_copies<0>()
    : stages_ == 3 ? wait_for_copies<1>()
    : stages_ == 4 ? wait_for_copies<2>()
                   : wait_for_copies<3>();
    __syncthreads();
  }

  __device__ __forceinline__ Scores whole_scores(const Fragment<T, kDepth>& queries, const Stage& keys) const {
    Scores scores{};
    const uint32_t lane = lane_index();
#pragma unroll
    for (int step = 0; step < kDepth / 16; ++step) {
      uint32_t left[4];
      fetch_square<false>(left, queries, 0, step);
      const uint32_t address =
          keys.address() + Stage::offset(lane % 8 + lane / 16 * 8, member() * kDepth + 16 * step + (lane & 8));
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t right[4];
        load_matrices<false>(right, address + key * Stage::kRowBytes);
        mma<T>(scores.values + key / 2, left, right[0], right[1]);
        mma<T>(scores.values + key / 2 + 4, left, right[2], right[3]);
      }
    }
#pragma unroll
    for (int four = 0; four < kKeys / 8; ++four) {
      const float* values = scores.values + 4 * four;
      shared_.scores[warp()][four][lane] = {values[0], values[1], values[2], values[3]};
    }
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warp() / kTeam), "n"(kTeam * kWarpSize) : "memory");
    scores = {};
#pragma unroll
    for (int index = 0; index < kTeam * kKeys / 8; ++index) {
      const float4 part = shared_.scores[warp() - member() + index % kTeam][index / kTeam][lane];
      float* values = scores.values + index / kTeam * 4;
      values[0] += part.x, values[1] += part.y, values[2] += part.z, values[3] += part.w;
    }
    return scores;
  }

  __device__ __forceinline__ void compute(const Piece& piece) {
    const int begin = piece.tiles.begin * kTile, end = min(piece.tiles.end * kTile, piece.length);
    const int ahead = (stages_ - 1) * kKeys;
    look_up(piece, begin);
    __syncthreads();  // the last piece's stages have been read
    for (int index = 0; index < stages_ - 1; ++index) start_copy(piece, begin + index * kKeys, end, index);
    const auto queries = load_queries(piece);

    Softmax softmax;
    Accumulator<kColumns> out{};
    float factors[2];
#pragma unroll 1
    for (int token = begin, current = 0, previous = stages_ - 1; token < end; token += kKeys) {
      await_stage();
      start_copy(piece, token + ahead, end, previous);
      Scores scores = whole_scores(queries, stage(current));
      softmax.absorb(params_, block_, piece, warp_row(), token, scores, factors);
      rescale_rows(factors, out);
      const auto& values = reinterpret_cast<const Tile<kKeys, kColumns>*>(&stage(current))[member()];
      warp_multiply_add<T>(out, to_fragment<T>(scores), columns_from(values));
      previous = current;
      current = current + 1 == stages_ ? 0 : current + 1;
    }
    softmax.finish(block_, piece, warp_row(), member() == 0, factors);
    block_.write_out<T>(piece, warp_row(), member() * kColumns, out, factors);
  }

  const Params& params_;
  Shared& shared_;
  const Block block_;
  const int stages_;
  uint2 entries_[kRowsOfThread];
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1) decode_sm80(const __grid_constant__ Params params, int stages) {
  Kernel(params, stages).run();
}

template <class Kernel>
cudaError_t launch_decoder(const Params& params, cudaStream_t stream) {
  constexpr int kFixed = sizeof(typename Kernel::Shared), kStage = sizeof(typename Kernel::Stage);
  static_assert(kFixed + 2 * kStage <= 99 * 1024);
  const int stages = std::min((params.gpu.shared_bytes - kFixed) / kStage, kMostStages);
  const Grid grid{params.plan.workers * params.plan.row_tiles, Kernel::kThreads, kFixed + stages * kStage};
  return launch(decode_sm80<Kernel>, grid, stream, params, stages);
}

}  // namespace

cudaError_t launch_sm80(const Params& params, cudaStream_t stream) {
  return with_variant(params, [&]<class T, int kValueDim>() {
    if (params.plan.tile_rows == 16) return launch_decoder<Decoder<T, kValueDim, 16>>(params, stream);
    return params.plan.tile_rows == 32 ? launch_decoder<Decoder<T, kValueDim, 32>>(params, stream)
                                       : launch_decoder<Decoder<T, kValueDim, 64>>(params, stream);
  });
}

}  // namespace torchweld::mla_decode
