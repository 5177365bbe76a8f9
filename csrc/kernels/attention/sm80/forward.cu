// Attention forward by mma.sync, as in FlashAttention-2.
//
// Tiling:  persistent blocks take 128 query rows at a time, and loop over tiles of 64 keys (32 at head size 256).
// Roles:   eight warps own 16 rows each, with Q in registers. All of them load by cp.async, one tile ahead.
// Memory:  two stages of K and V, 80 KB at 192/128. Q passes through the same memory first. Keys that a mask hides
//          from every query are loaded as zeros.
#include "kernels/attention/query_rows.cuh"
#include "kernels/attention/sm80/common.cuh"

namespace torchweld::attention::sm80 {
namespace {

template <int kHeadDim, int kHeadDimV>
struct SharedStorage {
  static constexpr int kBlockN = forward_block_n_sm80(kHeadDim);

  union {
    Tile<kForwardBlockM, kHeadDim> q;
    struct {
      Tile<kBlockN, kHeadDim> k;
      Tile<kBlockN, kHeadDimV> v;
    } stages[2];
  };
  WorkTile work;
  ForwardMask mask;
};

template <class T, int kHeadDim, int kHeadDimV, bool kHasSoftcapOrDropout, bool kHasMask>
__global__ void __launch_bounds__(kThreads, 1) forward_sm80(const __grid_constant__ ForwardParams params) {
  auto& smem = dynamic_smem<SharedStorage<kHeadDim, kHeadDimV>>();
  static_assert(sizeof(smem) <= kSmemCapacity);
  constexpr int kBlockN = SharedStorage<kHeadDim, kHeadDimV>::kBlockN;
  const int dilation = params.geometry.dilation, warp_row = threadIdx.x / kWarpSize * 16;

  for_each_work(params.geometry, params.plan.scheduler, smem.work, [&](const WorkTile& work) {
    // A mask's tiles start at multiples of kBlockM, and that block_n moves no query from there.
    ForwardItem item(params.geometry.band, params.plan, work, kHasMask ? kForwardBlockM : kBlockN);
    KeyTileCursor cursor{};  // at the tile that was loaded last
    if constexpr (kHasMask) {
      if (threadIdx.x == 0) smem.mask.load(params, work, item);
      __syncthreads();
      cursor = smem.mask.first;
      item.steps = smem.mask.steps;
    }
    QueryRows<T, kHasSoftcapOrDropout> queries(params, work, item, warp_row);
    Accumulator<kHeadDimV> out{};
    if (item.steps == 0) return queries.write(out);

    load_tile(smem.q, {params.q, params.sizes}, work.sequence.queries(), dilation, [&](int row) {
      return RowPlace{item.first_query + row / params.plan.packed_heads,
                      item.first_head + row % params.plan.packed_heads};
    });
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    const auto q = load_fragment<T>(smem.q, warp_row);
    __syncthreads();

    const int key_head = item.first_head / params.sizes.group();
    const auto key_at = [&](int step) { return kHasMask ? cursor.tile * kBlockN : item.first_key + step * kBlockN; };
    const auto load_keys = [&](int step) {
      const UnseenKeys unseen = kHasMask && cursor.run.is_partial() ? smem.mask.unseen_keys[cursor.tile] : UnseenKeys{};
      const auto place_of = [&](int row) {
        const bool is_unseen = (row < 32 ? unseen.words[0] : unseen.words[1]) >> row % 32 & 1;
        return RowPlace{is_unseen ? work.sequence.k_length : key_at(step) + row, key_head};
      };
      load_tile(smem.stages[step % 2].k, {params.k, params.sizes}, work.sequence.keys(), dilation, place_of);
      load_tile(smem.stages[step % 2].v, {params.v, params.sizes}, work.sequence.keys(), dilation, place_of);
      cp_async_commit();
    };
    load_keys(0);
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step) {
      cp_async_wait<0>();
      __syncthreads();
      const int first_key = key_at(step);
      uint2 kept{};
      if constexpr (kHasMask) {
        kept = ForwardBits(params.mask, smem.mask.block_row, warp_row).at(cursor);
        cursor.advance(params.mask, smem.mask.block_row);
      }
      if (step + 1 < item.steps) load_keys(step + 1);
      Accumulator<kBlockN> scores{};
      warp_gemm<T>(scores, q, rows_from(smem.stages[step % 2].k));
      Fragment<T, kBlockN> probs;
      if constexpr (kHasMask) {
        queries.cap_and_mask(scores, kept);
        const bool is_done = step > 0 && !params.row_maxima && queries.try_unmasked_tile(scores, probs);
        queries.finish_softmax(is_done, scores, first_key, probs, out);
      } else {
        probs = queries.online_softmax(scores, first_key, out);
      }
      warp_gemm<T>(out, probs, columns_from(smem.stages[step % 2].v));
    }
    queries.write(out);
  });
}

}  // namespace
}  // namespace torchweld::attention::sm80

namespace torchweld::attention {

cudaError_t launch_forward_sm80(const ForwardParams& params, cudaStream_t stream) {
  return launch_forward_around(params, stream, [&]<int kHeadDim, int kHeadDimV>() {
    return sm80::with_options(params, [&]<class T, bool kHasSoftcapOrDropout, bool kHasMask>() {
      const Grid grid{params.plan.scheduler.blocks, sm80::kThreads, sizeof(sm80::SharedStorage<kHeadDim, kHeadDimV>)};
      return launch(sm80::forward_sm80<T, kHeadDim, kHeadDimV, kHasSoftcapOrDropout, kHasMask>, grid, stream, params);
    });
  });
}

}  // namespace torchweld::attention
