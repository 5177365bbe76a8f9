// Attention backward by mma.sync, as in FlashAttention-2.
//
// Tiling:  a persistent block keeps 128 keys (64 above head size 128), and loops over tiles of 64 queries (32 at head
//          size 256). It computes S transposed.
// Roles:   a warp owns 16 keys, with their V in registers. Above head size 128 their dK and dV would not fit, so four
//          warps compute P and dV, and four others dS and dK. All eight then compute dQ and add it to the float32
//          accumulator, while the next queries load.
// Memory:  at 192/128, K 24 + Q 24 + dO 16 + P 8 + dS 8 KB. V passes through the memory of Q and dO first.
#include "kernels/attention/key_rows.cuh"
#include "kernels/attention/sm80/common.cuh"

namespace torchweld::attention::sm80 {
namespace {

template <class T, int kHeadDim, int kHeadDimV, bool kHasSoftcapOrDropout, bool kHasMask>
class Backward {
 public:
  static constexpr int kBlockN = backward_block_n_sm80(kHeadDim), kKeyWarps = kBlockN / 16;
  static constexpr bool kSplitsRoles = kKeyWarps * kWarpSize < kThreads;
  static constexpr int kBlockM = kHeadDim == 256 ? 32 : 64;
  static constexpr int kParts = kBackwardBlockM / kBlockM;  // of a row tile
  using Slopes = Fragment<T, kBlockM>;

  struct SharedStorage {
    Tile<kBlockN, kHeadDim> k;
    union {
      Tile<kBlockN, kHeadDimV> v;
      struct {
        Tile<kBlockM, kHeadDim> q;
        Tile<kBlockM, kHeadDimV> grad_out;
      } rows;
    };
    Tile<kBlockN, kBlockM, kBlockM> grad_scores;
    uint4 slopes[sizeof(Slopes) / 16][kHalfThreads];
    alignas(16) float lse_log2[kBlockM], delta[kBlockM];
    WorkTile work;
    BackwardMask mask;
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

  __device__ __forceinline__ Backward(const BackwardParams& params, const WorkTile& work)
      : params_(params), smem_(dynamic_smem<SharedStorage>()), item_(params, work, kBlockN) {}

  __device__ __forceinline__ void make_both() const {
    Accumulator<kHeadDim> grad_k{};
    Accumulator<kHeadDimV> grad_v{};
    Fragment<T, kHeadDimV> v;
    for_each_step([&] { v = load_fragment<T>(smem_.v, warp_key()); },
                  [&](const Step& step, int first_query) {
                    const auto probs = compute_probs(step, first_query);
                    warp_gemm<T>(grad_v, probs.kept, columns_from(smem_.rows.grad_out));
                    add_grad_k(grad_k, probs.slopes(), grad_probs(v));
                  });
    write_grad_v<T>(params_, item_.work, item_.first_key + warp_key(), grad_v);
    write_grad_k<T>(params_, item_.work, item_.first_key + warp_key(), grad_k);
  }

  __device__ __forceinline__ void make_grad_v() const {
    Accumulator<kHeadDimV> grad_v{};
    for_each_step([] {},
                  [&](const Step& step, int first_query) {
                    const auto probs = compute_probs(step, first_query);
                    store_raw_fragment(probs.slopes(), smem_.slopes);
                    barrier();
                    warp_gemm<T>(grad_v, probs.kept, columns_from(smem_.rows.grad_out));
                  });
    write_grad_v<T>(params_, item_.work, item_.first_key + warp_key(), grad_v);
  }

  __device__ __forceinline__ void make_grad_k() const {
    Accumulator<kHeadDim> grad_k{};
    Fragment<T, kHeadDimV> v;
    for_each_step([&] { v = load_fragment<T>(smem_.v, warp_key()); },
                  [&](const Step&, int) {
                    const auto of_probs = grad_probs(v);
                    barrier();
                    add_grad_k(grad_k, load_raw_fragment<Slopes>(smem_.slopes), of_probs);
                  });
    write_grad_k<T>(params_, item_.work, item_.first_key + warp_key(), grad_k);
  }

 private:
  struct Step : BackwardStep {
    int run_number;  // of the mask's block row
  };

  __device__ __forceinline__ TileRun run_of(const Step& step) const {
    return smem_.mask.block_row.run(params_.mask, step.run_number);
  }

  __device__ __forceinline__ void advance(Step& step) const {
    step.advance(params_.plan.heads_per_item);
    if (!kHasMask || step.row_tile >= run_of(step).begin) return;
    ++step.run_number;
    step.row_tile = run_of(step).end() - 1;
  }

  // What Probs needs to know of the mask or the band.
  __device__ __forceinline__ auto masking(const Step& step, int first_query) const {
    if constexpr (kHasMask) {
      if (!run_of(step).is_partial()) return KeptSlots{0, false};
      const int64_t tile = smem_.mask.block_row.first_tile(params_.mask) + step.row_tile;
      const uint32_t word =
          params_.mask.bits[tile * TiledMask::kBackwardTileWords + threadIdx.x % (kKeyWarps * kWarpSize)];
      return KeptSlots{word >> (first_query - step.first_query()) / kQuad};
    } else {
      return !item_.unmasked.covers(first_query, kBlockM);
    }
  }

  __device__ __forceinline__ Probs<T, kHasSoftcapOrDropout, kBlockM> compute_probs(const Step& step,
                                                                                   int first_query) const {
    const auto masked = masking(step, first_query);
    Accumulator<kBlockM> scores{};
    warp_gemm<T>(scores, rows_from(smem_.k, warp_key()), rows_from(smem_.rows.q));
    return {params_, item_, step, first_query, masked, item_.first_key + warp_key(), scores, PerColumn(smem_.lse_log2)};
  }

  __device__ __forceinline__ Accumulator<kBlockM> grad_probs(const Fragment<T, kHeadDimV>& v) const {
    Accumulator<kBlockM> gradient{};
    warp_gemm<T>(gradient, v, rows_from(smem_.rows.grad_out));
    return gradient;
  }

  __device__ __forceinline__ void add_grad_k(Accumulator<kHeadDim>& grad_k, const Slopes& slopes,
                                             const Accumulator<kBlockM>& grad_probs) const {
    const auto grad_scores = score_gradients<kHasSoftcapOrDropout>(params_, slopes, grad_probs, PerColumn(smem_.delta));
    store_fragment(grad_scores, smem_.grad_scores, warp_key());
    warp_gemm<T>(grad_k, grad_scores, columns_from(smem_.rows.q));
  }

  __device__ __forceinline__ static int warp_key() { return threadIdx.x / kWarpSize % kKeyWarps * 16; }

  __device__ __forceinline__ static void barrier() { named_barrier_sync<1, kThreads>(); }

  __device__ __forceinline__ static void await_loads() {
    cp_async_commit();
    cp_async_wait<0>();
    barrier();
  }

  __device__ __forceinline__ void load_queries(const BackwardStep& step, int part) const {
    const auto place_of = [&](int row) {
      return RowPlace{step.first_query() + part * kBlockM + row, step.head(item_)};
    };
    const TokenSpan queries = item_.work.sequence.queries();
    load_tile(smem_.rows.q, {params_.q, params_.sizes}, queries, params_.geometry.dilation, place_of);
    load_tile(smem_.rows.grad_out, {params_.grad_out, params_.sizes}, queries, params_.geometry.dilation, place_of);
    if (const int row = 4 * threadIdx.x; row < kBlockM) {
      const RowStats& terms = params_.plan.row_stats[step.record(params_.sizes, item_.first_record)];
      cp_async(smem_address(smem_.lse_log2 + row), terms.lse_log2 + part * kBlockM + row);
      cp_async(smem_address(smem_.delta + row), terms.delta + part * kBlockM + row);
    }
  }

  // A few columns at a time, which leaves registers for V.
  template <bool kIsResult>
  __device__ __forceinline__ void add_grad_q(uint32_t record, int part) const {
    constexpr int kRowWarps = kBlockM / 16, kWarpColumns = kHeadDim * kRowWarps / kGradQWarps,
                  kWidth = kHeadDim == 128 ? 64 : 32;
    const int warp = threadIdx.x / kWarpSize, row = warp % kRowWarps * 16;
#pragma unroll 1
    for (int done = 0; done < kWarpColumns; done += kWidth) {
      const int column = warp / kRowWarps * kWarpColumns + done;
      Accumulator<kWidth> grad_q{};
      warp_gemm<T>(grad_q, columns_from(smem_.grad_scores, row), columns_from(smem_.k, column));
      if (kIsResult) {
        const uint32_t heads = params_.sizes.q_heads;
        write_grad_q<T>(params_, item_.work.sequence, record / heads * kBackwardBlockM + part * kBlockM + row,
                        record % heads, column, grad_q);
        continue;
      }
      auto& sums = part_sums<kHeadDim / 2>(params_.plan, record, column / (kHeadDim / 2));
#pragma unroll
      for (int vector = 0; vector < kWidth / 8; ++vector) {
        sums.add(column % (kHeadDim / 2) / 8 + vector, (part * kBlockM + row) / 16, grad_q.values + 4 * vector);
      }
    }
  }

  // Calls `take_values()` while V is in shared memory, and then `take_step(step, first_query)` for each step.
  template <class TakeValues, class TakeStep>
  __device__ __forceinline__ void for_each_step(const TakeValues& take_values, const TakeStep& take_step) const {
    if constexpr (kHasMask) {
      if (threadIdx.x == 0) smem_.mask.load(params_.mask, item_);
      barrier();
    }
    const Range row_tiles = kHasMask ? smem_.mask.row_tiles() : item_.row_tiles;
    if (row_tiles.size() == 0) return;
    // Keys that the mask hides from every query are loaded as zeros.
    const auto key_place = [&](int row) {
      const bool is_unseen = kHasMask && smem_.mask.is_unseen(row);
      return RowPlace{is_unseen ? item_.work.sequence.k_length : item_.first_key + row, item_.key_head};
    };
    load_tile(smem_.k, {params_.k, params_.sizes}, item_.work.sequence.keys(), params_.geometry.dilation, key_place);
    load_tile(smem_.v, {params_.v, params_.sizes}, item_.work.sequence.keys(), params_.geometry.dilation, key_place);
    await_loads();
    take_values();
    barrier();
    const bool is_result = !kHasMask && item_.work.sequence.k_length < params_.plan.sum_tiling.min_keys;
    const int first_target = item_.first_record_of(params_, is_result ? DqTarget::kResult : DqTarget::kAccumulator);
    Step step{{row_tiles.end - 1}};
    load_queries(step, 0);
    await_loads();

#pragma unroll 1
    for (int part = 0; step.row_tile >= row_tiles.begin; part = (part + 1) % kParts) {
      take_step(step, step.first_query() + part * kBlockM);
      const uint32_t record = step.record(params_.sizes, item_.first_record),
                     target = step.record(params_.sizes, first_target);
      const bool is_deterministic = params_.plan.semaphores && threadIdx.x == 0;
      if (is_deterministic && part == 0) {
        const int* semaphore = params_.plan.semaphores + kMaxGradQParts * record;
        kHasMask ? smem_.mask.wait_semaphore(params_.mask, semaphore, step.row_tile)
                 : item_.wait_semaphore(semaphore, step.row_tile);
      }
      barrier();

      if (part == kParts - 1) advance(step);
      if (step.row_tile >= row_tiles.begin) load_queries(step, (part + 1) % kParts);
      if (__builtin_expect(is_result, false)) {
        add_grad_q<true>(target, part);
      } else {
        add_grad_q<false>(target, part);
      }
      await_loads();
      if (is_deterministic && part == kParts - 1)
        item_.release_semaphore(params_.plan.semaphores + kMaxGradQParts * record);
    }
  }

  const BackwardParams& params_;
  SharedStorage& smem_;
  const BackwardItem item_;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1) backward_sm80(const __grid_constant__ BackwardParams params) {
  for_each_work(params.geometry, params.plan.scheduler, dynamic_smem<typename Kernel::SharedStorage>().work,
                [&](const WorkTile& work) {
                  const Kernel kernel(params, work);
                  if constexpr (!Kernel::kSplitsRoles) {
                    kernel.make_both();
                  } else if (threadIdx.x < kHalfThreads) {
                    kernel.make_grad_v();
                  } else {
                    kernel.make_grad_k();
                  }
                });
}

}  // namespace
}  // namespace torchweld::attention::sm80

namespace torchweld::attention {

cudaError_t launch_backward_sm80(const BackwardParams& params, cudaStream_t stream) {
  return launch_backward_around(params, false, stream, [&]<int kHeadDim, int kHeadDimV>() {
    return sm80::with_options(params, [&]<class T, bool kHasSoftcapOrDropout, bool kHasMask>() {
      using Kernel = sm80::Backward<T, kHeadDim, kHeadDimV, kHasSoftcapOrDropout, kHasMask>;
      return launch(sm80::backward_sm80<Kernel>,
                    {params.plan.scheduler.blocks, sm80::kThreads, sizeof(typename Kernel::SharedStorage)}, stream,
                    params);
    });
  });
}

}  // namespace torchweld::attention
