// Sparse attention's forward by gathering, on Hopper.
//
// Tiling:  blocks are persistent, and fetch work tiles from an atomic counter. A work tile loops over its list in tiles
//          of 64 keys, which come in three parts of up to 192 features.
// Roles:   one warpgroup computes S and P. Two more compute P V, each for half of the value columns. The first runs its
//          own part under the next tile's QK GEMM, and the rest runs under the next softmax. The producer warpgroup
//          gathers the keys by cp.async.
// Memory:  a pipeline of eight parts of 24 KB, through which the queries come too, by TMA. Their first two parts then
//          stay in registers, and the third in 24 KB more. P takes the last 64 features of its keys' third part, which
//          are not values.
#include "kernels/common/mma/online_softmax.cuh"
#include "kernels/sparse_attention/sm90/gather.cuh"

namespace torchweld::sparse_attention {
namespace {

constexpr int kPvWarpgroups = 2, kThreads = (kPvWarpgroups + 2) * kWarpgroupThreads;
constexpr int kParts = 3, kWidth = 192, kSlots = 8, kIterationSlots = ceil_div(kSlots, kParts);

// An iteration of the pipeline brings either a work tile's queries or one tile of its keys.
template <class T, int kHeadDim>
class Forward {
  using Part = Tile<kTileKeys, kWidth>;
  using LastPart = Tile<kTileKeys, kHeadDim - 2 * kWidth>;

 public:
  struct SharedStorage {
    Part slots[kSlots];
    LastPart last_of_queries;
    float rescales[kIterationSlots][kTileHeads], normalizers[kIterationSlots][kTileHeads];
    Barrier full_barriers[kSlots], empty_barriers[kSlots], probs_ready[kIterationSlots][kPvWarpgroups];
    int work_tiles[kIterationSlots];  // negative when none is left
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

  __device__ __forceinline__ Forward(const GatherParams& params, const TensorMap& query_map)
      : params_(params), query_map_(query_map), smem_(dynamic_smem<SharedStorage>()) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) {
      prefetch_descriptor(query_map_);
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
      while (compute_pv(warpgroup)) continue;
    } else if (warpgroup == kPvWarpgroups) {
      warpgroup_reg_alloc<160>();
      while (compute_probs()) continue;
    } else {
      warpgroup_reg_dealloc<32>();
      produce();
    }
  }

 private:
  __device__ __forceinline__ static int atoms_in(int part) { return part == 2 ? LastPart::kAtoms : Part::kAtoms; }

  __device__ __forceinline__ uint32_t slot(int part) const { return (iteration_ * kParts + part) % kSlots; }
  __device__ __forceinline__ uint32_t phase(int part) const { return (iteration_ * kParts + part) / kSlots; }
  __device__ __forceinline__ LastPart& last_part() const { return reinterpret_cast<LastPart&>(smem_.slots[slot(2)]); }
  __device__ __forceinline__ Atom& probs() const { return smem_.slots[slot(2)].atom(2); }
  __device__ __forceinline__ int& work_tile() const { return smem_.work_tiles[iteration_ % kIterationSlots]; }

  __device__ __forceinline__ Barrier& acquire(int part) const {
    smem_.empty_barriers[slot(part)].wait(phase(part) + 1);
    return smem_.full_barriers[slot(part)];
  }

  __device__ __forceinline__ void produce() {
    const bool is_leader = thread_in_warpgroup() == 0;
    int taken = is_leader ? atomicAdd(&params_.lists.schedule->taken, 1) : 0;
#pragma unroll 1
    for (;;) {
      // Once the second slot is free, all have read the number that this one replaces.
      acquire(0), acquire(1);
      if (is_leader) work_tile() = params_.tiles() - 1 - taken;  // later queries have longer lists
      sync_warpgroups(2, 1);
      const int index = uniform(work_tile());
      if (index < 0) return acquire(2).arrive();
      if (is_leader) taken = atomicAdd(&params_.lists.schedule->taken, 1);

      const WorkTile work(params_, index);
      const int* list = work.list(params_);
      KeyGather::Indices indices = KeyGather::fetch(list, true);
#pragma unroll 1
      for (int part = 0; part < kParts; ++part) {
        Barrier& full_barrier = acquire(part).arrive_expect_tx(is_leader ? atoms_in(part) * sizeof(Atom) : 0);
        if (uniform(warp_in_warpgroup()) == 0 && elect_one())
          work.load(params_, query_map_, smem_.slots[slot(part)].address(), part * kWidth, atoms_in(part),
                    full_barrier);
      }
      ++iteration_;
      const char* origin = KeyGather::origin(params_, work.batch);
#pragma unroll 1
      for (int left = tiles_of(work.key_count(params_)); left > 0; --left, ++iteration_) {
        const KeyGather gather(params_, origin, indices);
        indices = KeyGather::fetch(list += kTileKeys, left > 1);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          Barrier& full_barrier = acquire(part);
          gather.copy(smem_.slots[slot(part)].address(), part * kWidth, atoms_in(part));
          full_barrier.cp_async_arrive();
        }
      }
    }
  }

  __device__ __forceinline__ const Part& await_part(int part) const {
    smem_.full_barriers[slot(part)].wait(phase(part));
    return smem_.slots[slot(part)];
  }

  // The fence also publishes the previous P.
  __device__ __forceinline__ const Part& await_keys(int part) const {
    const Part& keys = await_part(part);
    fence_proxy_async();
    return keys;
  }

  // These two run one work tile, and tell whether there was one.
  __device__ __forceinline__ bool compute_probs() {
    await_part(2);
    const int index = uniform(work_tile());
    if (index < 0) {
      for (Barrier& probs_ready : smem_.probs_ready[iteration_ % kIterationSlots]) probs_ready.arrive();
      return false;
    }
    LazyOnlineSoftmax softmax;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = min(WorkTile(params_, index).first_head + row_of(half), params_.heads - 1);
      softmax.start_with(half, load_or(params_.sink, head, -kInfinity) * kLog2e);
    }
    const int keys = WorkTile(params_, index).key_count(params_);
    store_fragment(load_fragment<T>(last_part(), warp_row()), smem_.last_of_queries, warp_row());
    const Fragment<T, kWidth> queries[] = {load_fragment<T>(await_part(0), warp_row()),
                                           load_fragment<T>(await_part(1), warp_row())};
    fence_proxy_async();
    sync_warpgroups(1, 1);
    for (Barrier& probs_ready : smem_.probs_ready[iteration_ % kIterationSlots]) probs_ready.arrive();
    ++iteration_;

    const auto previous = [&] { return (iteration_ - 1) % kIterationSlots; };
    int done = 0;
#pragma unroll 1
    do {
      Accumulator<kTileKeys> scores;
      wgmma<T>(scores, queries[0], rows(await_keys(0)));
      smem_.probs_ready[previous()][0].arrive(done > 0);
      wgmma_accumulate<T>(scores, queries[1], rows(await_keys(1)));
      await_keys(2);
      wgmma_accumulate<T>(scores, rows(smem_.last_of_queries), rows(last_part()));
      smem_.probs_ready[previous()][1].arrive(done > 0);
      wgmma_wait(scores);

      float rescales[2];
      const auto visible = [&](int) { return keys - done; };
      softmax.update(scores, params_.scale * kLog2e, keys - done < kTileKeys, visible, rescales);
      if constexpr (kHeadDim > kValueDim) sync_warpgroups(1, 1);  // all four warps have read what P overwrites
      store_fragment(to_fragment<T>(scores), probs(), warp_row());
      publish(rescales, smem_.rescales[iteration_ % kIterationSlots]);
      ++iteration_;
    } while ((done += kTileKeys) < keys);

    float normalizers[2], lse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      normalizers[half] = softmax.finalize(half, [&](float log2_lse) { lse[half] = log2_lse * kLn2; });
    publish(normalizers, smem_.normalizers[previous()]);
    fence_proxy_async();
    for (Barrier& probs_ready : smem_.probs_ready[previous()]) probs_ready.arrive();
    const WorkTile work(params_, opaque(index));
    const int head = work.first_head + row_of(lane_index() % 2);
    if (lane_index() % kQuad < 2 && head < params_.heads)
      params_.lse[work.lse_index(params_, head)] = lane_index() % 2 ? lse[1] : lse[0];
    return true;
  }

  __device__ __forceinline__ static void publish(const float (&factors)[2], float (&of_rows)[kTileHeads]) {
    if (lane_index() % kQuad < 2) of_rows[row_of(lane_index() % 2)] = lane_index() % 2 ? factors[1] : factors[0];
  }

  // Only one PV warpgroup reads each of the first two parts, so it arrives for both warpgroups.
  __device__ __forceinline__ void release(int part) const {
    smem_.empty_barriers[slot(part)].arrive();
    if (part < kPvWarpgroups) smem_.empty_barriers[slot(part)].arrive();
  }

  __device__ __forceinline__ bool compute_pv(int part) {
    __builtin_assume(part < kPvWarpgroups);
    const auto wait_for_probs = [&](int index) {
      smem_.probs_ready[iteration_ % kIterationSlots][index].wait(iteration_ / kIterationSlots);
    };
    wait_for_probs(part);
    const int index = uniform(work_tile());
    if (index < 0) return false;
    release(part), release(2);
    Accumulator<kWidth> out{};
    Accumulator<64> out_of_last{};
    float factors[2];
#pragma unroll 1
    for (int left = tiles_of(WorkTile(params_, index).key_count(params_)); left > 0; --left) {
      ++iteration_;
      wait_for_probs(part);
      const float* of_rows = smem_.rescales[iteration_ % kIterationSlots];
      const float rescales[] = {of_rows[row_of(0)], of_rows[row_of(1)]};
      rescale_rows(rescales, out, out_of_last);
      wgmma_accumulate<T>(out, rows(probs()), columns(smem_.slots[slot(part)]));
      wgmma_wait(out);
      release(part);
      wait_for_probs(1);
      wgmma_accumulate<T>(out_of_last, rows(probs()), columns(last_part().atom(part)));
      wgmma_wait(out_of_last);
      smem_.empty_barriers[slot(2)].arrive(left > 1);
    }
    for (int half = 0; half < 2; ++half) factors[half] = smem_.normalizers[iteration_ % kIterationSlots][row_of(half)];
    release(2);
    ++iteration_;
    const WorkTile work(params_, opaque(index));
    work.write<T>(params_, params_.out, part * kWidth, out, factors);
    work.write<T>(params_, params_.out, 2 * kWidth + 64 * part, out_of_last, factors);
    return true;
  }

  const GatherParams& params_;
  const TensorMap& query_map_;
  SharedStorage& smem_;
  uint32_t iteration_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    gather_forward(const __grid_constant__ GatherParams params, const __grid_constant__ TensorMap query_map) {
  Kernel(params, query_map).run();
}

}  // namespace

cudaError_t launch_gather_forward(const GatherParams& params, cudaStream_t stream) {
  TensorMap query_map;
  TORCHWELD_TRY(make_heads_map(query_map, params, params.q, params.head_dim));
  return with_variant(params, [&]<class T, int kHeadDim>() {
    using Kernel = Forward<T, kHeadDim>;
    const Grid grid{std::min(params.tiles(), params.gpu.num_sms), kThreads, sizeof(typename Kernel::SharedStorage)};
    return launch(gather_forward<Kernel>, grid, stream, params, query_map);
  });
}

}  // namespace torchweld::sparse_attention
