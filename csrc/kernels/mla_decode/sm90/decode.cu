// Paged MLA decoding on Hopper.
//
// Tiling:  a block takes 64 rows, and loops over its range of the cache in tiles of 64 tokens. A tile comes in three
//          parts: 192 features each at 576/512, or 128, 128 and 64 at 320/256.
// Roles:   one warpgroup computes S and P. Two more compute P V, each for half of the value columns. The first runs its
//          own part under the next tile's QK GEMM, and the rest runs under the next softmax. One producer warp for each
//          part loads it by TMA. A request's last tile, and pages whose size is no multiple of 8, are loaded by
//          cp.async, by four warps of 16 rows each.
// Memory:  a pipeline of eight parts of 24 KB, through which the queries come too. Their first two parts then stay in
//          registers, and the third in 24 KB more. P overwrites its keys' last 64 features, which are not values.
#include <numeric>

#include "kernels/common/sm90/gemm.cuh"
#include "kernels/common/sm90/tma.cuh"
#include "kernels/mla_decode/block.cuh"

namespace torchweld::mla_decode {
namespace {

using namespace sm90;

constexpr int kPvWarpgroups = 2, kThreads = (kPvWarpgroups + 2) * kWarpgroupThreads, kParts = 3;

struct Loading {
  TensorMap queries, cache;
  int box_rows;  // 0: no TMA
};

template <class T, int kHeadDimV>
class Decoder {
  static constexpr bool kIsWide = kHeadDimV == 512;
  static constexpr int kWidth = kIsWide ? 192 : 128, kSlots = kIsWide ? 8 : 12,
                       kIterationSlots = ceil_div(kSlots, kParts);
  using Part = Tile<kBlockN, kWidth>;
  using LastPart = Tile<kBlockN, kIsWide ? 192 : 64>;
  using Atom = Tile<kBlockN, 64>;

 public:
  struct SharedStorage {
    Part slots[kSlots];
    LastPart last_of_queries;
    float rescales[kIterationSlots][kWarpgroupRows], normalizers[kIterationSlots][kWarpgroupRows];
    Barrier full_barriers[kSlots], empty_barriers[kSlots], probs_ready[kIterationSlots][kPvWarpgroups];
    WorkRange range;
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

  __device__ __forceinline__ Decoder(const Params& params, const Loading& loading)
      : params_(params), loading_(loading), smem_(dynamic_smem<SharedStorage>()), block_(params, smem_.range) {}

  __device__ __forceinline__ void run() {
    block_.begin();
    if (threadIdx.x == 2 * kWarpSize) {
      prefetch_descriptor(loading_.queries);
      if (loading_.box_rows) prefetch_descriptor(loading_.cache);
      for (int slot = 0; slot < kSlots; ++slot) {
        smem_.full_barriers[slot].init(kWarpgroupThreads);
        smem_.empty_barriers[slot].init(kPvWarpgroups * kWarpgroupThreads);
      }
      for (int index = 0; index < kIterationSlots * kPvWarpgroups; ++index)
        smem_.probs_ready[index / kPvWarpgroups][index % kPvWarpgroups].init(kWarpgroupThreads);
    }
    sync_after_barrier_init();

    const int warpgroup = warpgroup_index();
    if (warpgroup < kPvWarpgroups) {
      warpgroup_reg_alloc<160>();
      block_.for_each_split([&](const Split& split) { compute_pv(split, warpgroup); });
    } else if (warpgroup == kPvWarpgroups) {
      warpgroup_reg_alloc<160>();
      block_.for_each_split([&](const Split& split) { compute_probs(split); });
    } else {
      warpgroup_reg_dealloc<32>();
      const int warp = uniform(warp_in_warpgroup());
      block_.for_each_split([&](const Split& split) { load(split, warp); });
    }
  }

 private:
  __device__ __forceinline__ static int atoms_in(int part) { return part == 2 ? LastPart::kAtoms : Part::kAtoms; }

  __device__ __forceinline__ uint32_t slot(int part) const { return (iteration_ * kParts + part) % kSlots; }
  __device__ __forceinline__ uint32_t phase(int part) const { return (iteration_ * kParts + part) / kSlots; }
  __device__ __forceinline__ LastPart& last_part() const { return reinterpret_cast<LastPart&>(smem_.slots[slot(2)]); }
  __device__ __forceinline__ Atom& probs() const { return last_part().atom(LastPart::kAtoms - 1); }

  // TMA would bring the rows past the length, which may hold NaN.
  __device__ __forceinline__ bool comes_by_tma(const Split& split, int tile) const {
    return loading_.box_rows && (tile + 1) * kBlockN <= split.length;
  }

  __device__ __forceinline__ static void sync_loaders() { named_barrier_sync<2, kWarpgroupThreads>(); }

  __device__ __forceinline__ Barrier& acquire(int part) const {
    smem_.empty_barriers[slot(part)].wait(phase(part) + 1);
    return smem_.full_barriers[slot(part)];
  }

  __device__ __forceinline__ void load_queries(const Split& split, int part) const {
    const int atom = lane_index();
    const bool is_mine = atom < atoms_in(part);
    const TmaView view(loading_.queries, {split.request, 0, params_.rows()});
    Barrier& full_barrier = acquire(part).arrive_expect_tx(is_mine ? sizeof(Atom) : 0);
    if (!is_mine) return;
    view.load_box(smem_.slots[slot(part)].atom(atom).address(), block_.first_row(), 0, part * kWidth + 64 * atom,
                  full_barrier);
  }

  // A lane finds one row, and its warp copies four rows at a time.
  __device__ __forceinline__ void copy_tile(const Split& split, int first_token, int warp) const {
    constexpr int kWarpRows = kBlockN / kWarpgroupWarps;
    const int token = first_token + warp * kWarpRows + lane_index() % kWarpRows;
    const auto found = reinterpret_cast<uintptr_t>(block_.cached_row(split, token, block_.entry_for(split, token)));
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      Barrier& full_barrier = acquire(part);
#pragma unroll
      for (int first = 0; first < kWarpRows; first += kWarpSize / 8) {
        const int row = first + lane_index() / 8;
        const auto* source = reinterpret_cast<const uint4*>(__shfl_sync(kFullWarpMask, found, row));
        copy_row(params_, smem_.slots[slot(part)], warp * kWarpRows + row, source, part * kWidth);
      }
      full_barrier.cp_async_arrive();
    }
  }

  // A lane moves one box.
  __device__ __forceinline__ void load_part(const Split& split, int first_token, int part) const {
    const int atom = lane_index() % Part::kAtoms, row = lane_index() / Part::kAtoms * loading_.box_rows;
    const bool is_mine = row < kBlockN && atom < atoms_in(part);
    const int token = first_token + is_mine * row, in_page = params_.place_in_page(token);
    const int page = max(block_.page_in(block_.entry_for(split, token)), 0);
    const TmaView view(loading_.cache, {page, 0, params_.page_size});
    Barrier& full_barrier = acquire(part).arrive_expect_tx(is_mine ? loading_.box_rows * Atom::kRowBytes : 0);
    const uint32_t destination = smem_.slots[slot(part)].atom(atom).address() + row * Atom::kRowBytes;
    // A short range would spend much of its time evicting other kernels' lines from L2. Long ones are slower with the
    // hint.
    constexpr int kShortRange = 24;
    if (is_mine && smem_.range.partition.share <= kShortRange) {
      view.load_box(destination, in_page, 0, part * kWidth + 64 * atom, full_barrier, evict_first());
    } else if (is_mine) {
      view.load_box(destination, in_page, 0, part * kWidth + 64 * atom, full_barrier);
    }
  }

  // All four warps arrive for a part that is copied, but one loads it by TMA.
  __device__ __forceinline__ void arrive_for_other_warps(int part) const {
#pragma unroll
    for (int warp = 1; warp < kWarpgroupWarps; ++warp) smem_.full_barriers[slot(part)].arrive();
  }

  // Slots pass from warp to warp, and an mbarrier cannot make a warp wait that is two phases ahead. So the producer
  // warps start each iteration together.
  __device__ __forceinline__ void load(const Split& split, int warp) {
    sync_loaders();
    if (warp < kParts) load_queries(split, warp), arrive_for_other_warps(warp);
    ++iteration_;
#pragma unroll 1
    for (int tile = split.tiles.begin; tile < split.tiles.end; ++tile, ++iteration_) {
      sync_loaders();
      if (!comes_by_tma(split, tile)) {
        copy_tile(split, tile * kBlockN, warp);
      } else if (warp < kParts) {
        load_part(split, tile * kBlockN, warp), arrive_for_other_warps(warp);
      }
    }
  }

  // The fence is predicated, since a branch between two GEMMs would serialise them.
  __device__ __forceinline__ const Part& await_part(int part, bool was_copied = false) const {
    smem_.full_barriers[slot(part)].wait(phase(part));
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p fence.proxy.async.shared::cta; }" ::"r"(int{was_copied})
                 : "memory");
    return smem_.slots[slot(part)];
  }

  __device__ __forceinline__ void compute_probs(const Split& split) {
    await_part(2);
    store_fragment(load_fragment<T>(last_part(), warp_row()), smem_.last_of_queries, warp_row());
    const Fragment<T, kWidth> queries[] = {load_fragment<T>(await_part(0), warp_row()),
                                           load_fragment<T>(await_part(1), warp_row())};
    fence_proxy_async();
    sync_warpgroups(1, 1);
    for (Barrier& probs_ready : smem_.probs_ready[iteration_ % kIterationSlots]) probs_ready.arrive();
    ++iteration_;

    SplitSoftmax softmax;
    const auto previous = [&] { return (iteration_ - 1) % kIterationSlots; };
    const int begin = uniform(split.tiles.begin), end = uniform(split.tiles.end);
#pragma unroll 1
    for (int tile = begin; tile < end; ++tile, ++iteration_) {
      const bool was_copied = !comes_by_tma(split, tile);
      Accumulator<kBlockN> scores;
      wgmma<T>(scores, queries[0], rows(await_part(0, was_copied)));
      fence_proxy_async();  // for the previous P: here the tensor cores are not waiting for it
      smem_.probs_ready[previous()][0].arrive(tile > begin);
      wgmma_accumulate<T>(scores, queries[1], rows(await_part(1, was_copied)));
      await_part(2, was_copied);
      wgmma_accumulate<T>(scores, rows(smem_.last_of_queries), rows(last_part()));
      smem_.probs_ready[previous()][1].arrive(tile > begin);
      wgmma_wait(scores);

      float rescales[2];
      softmax.update(params_, block_, split, warp_row(), tile * kBlockN, scores, rescales);
      sync_warpgroups(1, 1);  // all four warps have read the features that P overwrites
      store_fragment(to_fragment<T>(scores), probs(), warp_row());
      publish(rescales, smem_.rescales[iteration_ % kIterationSlots]);
    }
    float normalizers[2];
    softmax.finalize(block_, split, warp_row(), true, normalizers);
    publish(normalizers, smem_.normalizers[previous()]);
    fence_proxy_async();
    for (Barrier& probs_ready : smem_.probs_ready[previous()]) probs_ready.arrive();
  }

  __device__ __forceinline__ static void publish(const float (&factors)[2], float (&of_rows)[kWarpgroupRows]) {
    if (lane_index() % kQuad < 2) of_rows[row_of(lane_index() % 2)] = lane_index() % 2 ? factors[1] : factors[0];
  }

  // Only one PV warpgroup reads each of the first two parts, so it arrives for both warpgroups.
  __device__ __forceinline__ void release(int part) const {
    smem_.empty_barriers[slot(part)].arrive();
    if (part < kPvWarpgroups) smem_.empty_barriers[slot(part)].arrive();
  }

  __device__ __forceinline__ void compute_pv(const Split& split, int part) {
    __builtin_assume(part < kPvWarpgroups);
    const auto wait_for_probs = [&](int index) {
      smem_.probs_ready[iteration_ % kIterationSlots][index].wait(iteration_ / kIterationSlots);
    };
    wait_for_probs(part);
    release(part);
    Accumulator<kWidth> out{};
    Accumulator<64> out_of_last{};
#pragma unroll 1
    for (int left = uniform(split.tiles.size()); left > 0; --left) {
      release(2);
      ++iteration_;
      wait_for_probs(part);
      const float* of_rows = smem_.rescales[iteration_ % kIterationSlots];
      const float rescales[] = {of_rows[row_of(0)], of_rows[row_of(1)]};
      rescale_rows(rescales, out, out_of_last);
      wgmma_accumulate<T>(out, rows(probs()), columns(smem_.slots[slot(part)]));
      wgmma_wait(out);
      release(part);
      wait_for_probs(1);
      if constexpr (kIsWide) wgmma_accumulate<T>(out_of_last, rows(probs()), columns(last_part().atom(part)));
      wgmma_wait(out_of_last);
    }
    const float* of_rows = smem_.normalizers[iteration_ % kIterationSlots];
    const float factors[] = {of_rows[row_of(0)], of_rows[row_of(1)]};
    release(2);
    ++iteration_;
    block_.write_out<T>(split, warp_row(), part * kWidth, out, factors);
    if constexpr (kIsWide) block_.write_out<T>(split, warp_row(), 2 * kWidth + 64 * part, out_of_last, factors);
  }

  const Params& params_;
  const Loading& loading_;
  SharedStorage& smem_;
  const Block block_;
  uint32_t iteration_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    decode_sm90(const __grid_constant__ Params params, const __grid_constant__ Loading loading) {
  Kernel(params, loading).run();
}

}  // namespace

cudaError_t launch_sm90(const Params& params, cudaStream_t stream) {
  Loading loading{};
  TORCHWELD_TRY(make_tensor_map(loading.queries, params.q, {params.rows(), 1, params.key_dim}, {kWarpgroupRows}));
  if (params.pages > 0 && params.page_size % 8 == 0) {
    loading.box_rows = std::gcd(params.page_size, kBlockN);
    TORCHWELD_TRY(
        make_tensor_map(loading.cache, params.cache, {params.page_size, 1, params.key_dim}, {loading.box_rows}));
  }
  return with_variant(params, [&]<class T, int kHeadDimV>() {
    using Kernel = Decoder<T, kHeadDimV>;
    const Grid grid{params.plan.blocks(), kThreads, sizeof(typename Kernel::SharedStorage)};
    return launch(decode_sm90<Kernel>, grid, stream, params, loading);
  });
}

}  // namespace torchweld::mla_decode
