// Sparse attention's backward by gathering, on Hopper.
//
// Each key that a query lists adds over 2 KB to the float32 sums, and the path from the SMs to L2 sets the speed. The
// kernel is laid out to keep those additions flowing: they need neither the keys nor dQ, and run one tile behind.
//
// Tiling:  blocks are persistent, and fetch work tiles from an atomic counter. A work tile loops over its list in tiles
//          of 64 keys. Keys, Q and dO come in two parts: 256 features, and the rest.
// Roles:   one warpgroup computes S, dP and dS, and keeps 256 columns of dQ. One keeps the other columns, gathers each
//          part of the next keys as soon as the dQ GEMMs have read it, schedules, and computes delta. Two more take
//          turns at dKV = dS^T Q + P^T dO, 64 features at a time, and add it to the sums from their registers. In a
//          list's last tile they replace those features of Q and dO with the next work tile's, by TMA.
// Memory:  72 KB of Q, 64 KB of dO, 72 KB of keys, and 8 KB each of P and dS.
#include "kernels/common/device/vector.cuh"
#include "kernels/sparse_attention/sm90/gather.cuh"

namespace torchweld::sparse_attention {
namespace {

constexpr int kThreads = 4 * kWarpgroupThreads, kPartWidth = 256;
constexpr int kPartAtoms = kPartWidth / 64, kValueAtoms = kValueDim / 64;
// The scheduling warpgroup is at most two assignments ahead of any other.
constexpr int kAssignments = 4;

struct TensorMaps {
  TensorMap q, grad_out;
};

// A work tile in a block's hands.
struct Assignment {
  WorkTile work;
  int place;  // in the strip; negative when no work is left
  int keys, first_tile;
  bool prefetches_sums;
};

// The tiles of a list, in the order of their visits.
struct Sweep {
  int keys, tiles, first_tile;

  __device__ __forceinline__ explicit Sweep(const Assignment& assignment)
      : keys(uniform(assignment.keys)), tiles(tiles_of(keys)), first_tile(uniform(assignment.first_tile)) {}

  __device__ __forceinline__ int tile_at(int step) const {
    return first_tile + step - (first_tile + step < tiles ? 0 : tiles);
  }
};

// The `kColumns` columns of a tile from `first`.
template <int kColumns, class AnyTile>
__device__ __forceinline__ const Tile<64, kColumns>& columns_from(AnyTile& tile, int first) {
  return reinterpret_cast<const Tile<64, kColumns>&>(tile.atom(first / 64));
}

// Calls `write(address, four floats)` for a tile's terms. Two quads exchange halves of their rows, so that eight lanes
// write a whole cache line. `targets` are the rows of `table` for both quads' rows, in each half.
template <int kHeadDim, class Write>
__device__ __forceinline__ void for_each_line(const Accumulator<64>& terms, float* table, const int (&targets)[2][2],
                                              const Write& write) {
  const bool is_odd = lane_index() & kQuad;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int slot = 0; slot < terms.kSlots; slot += 8) {
      Floats<4> of_rows[2];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const float low = terms(half, slot + index), high = terms(half, slot + 4 + index);
        const float received = __shfl_xor_sync(kFullWarpMask, is_odd ? low : high, kQuad);
        of_rows[0][index] = is_odd ? received : low;
        of_rows[1][index] = is_odd ? high : received;
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) write(table + int64_t{targets[half][row]} * kHeadDim + 4 * slot, of_rows[row]);
    }
  }
}

// `round` counts a block's assignments, and `iteration_` its tiles of keys.
template <class T, int kHeadDim>
class Backward {
  static constexpr int kAtoms = kHeadDim / 64, kRest = kHeadDim - kPartWidth;

 public:
  struct SharedStorage {
    Tile<kTileHeads, kHeadDim> q;
    Tile<kTileHeads, kValueDim> grad_out;
    Tile<kTileKeys, kHeadDim> keys;
    Atom probs, grad_scores;
    float deltas[kTileHeads];
    Assignment assignments[kAssignments];
    Barrier assigned[kAssignments], heads_full[2], deltas_full;
    Pipeline<2> key_parts;
    Pipeline<1> scores;  // P and dS
  };
  static_assert(sizeof(SharedStorage) <= kSmemCapacity);

  __device__ __forceinline__ Backward(const GatherBackwardParams& params, const TensorMaps& maps)
      : params_(params), maps_(maps), smem_(dynamic_smem<SharedStorage>()) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) {
      for (Barrier& barrier : smem_.assigned) barrier.init(1);
      smem_.heads_full[0].init(kPartAtoms), smem_.heads_full[1].init(kAtoms - kPartAtoms);
      smem_.deltas_full.init(kWarpgroupThreads);
      smem_.key_parts.init(2 * kWarpgroupWarps, kWarpgroupWarps);
      smem_.scores.init(2 * kWarpgroupWarps, kWarpgroupWarps);
    }
    sync_after_barrier_init();

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      warpgroup_reg_alloc<192>();
      for (int round = 0; has_work(round); ++round) compute_scores(round);
    } else if (warpgroup == 1) {
      warpgroup_reg_alloc<192>();
      if (is_elected()) assign(0);
      const KeyGather gather = gather_of(await_assignment(0), 0);
      copy_keys(gather, 0, 0), copy_keys(gather, 0, 1);
      for (int round = 0; has_work(round); ++round) compute_deltas(round), gather_keys(round);
      cp_async_commit();
      cp_async_wait<0>();
    } else {
      warpgroup_reg_dealloc<64>();
#pragma unroll 1
      for (int atom = warpgroup % 2; atom < kAtoms; atom += 2) load_heads(0, atom);
      for (int round = 0; has_work(round); ++round) compute_grad_kv(round, warpgroup % 2);
    }
  }

 private:
  // A warpgroup's columns of dQ start at `kFirst` in each part.
  template <int kFirst, int kSecondWidth>
  struct GradQ {
    Accumulator<kPartWidth / 2> of_first{};
    Accumulator<kSecondWidth> of_second{};

    template <class GradScores>
    __device__ __forceinline__ void start(const GradScores& grad_scores, const SharedStorage& smem) {
      wgmma_accumulate<T>(of_first, grad_scores, columns(smem.keys, kFirst));
      wgmma_accumulate<T>(of_second, grad_scores, columns(smem.keys, kPartWidth + kFirst));
    }

    __device__ __forceinline__ void write(const GatherBackwardParams& params, const WorkTile work) const {
      work.write<T>(params, params.grad_q, kFirst, of_first, {1, 1});
      work.write<T>(params, params.grad_q, kPartWidth + kFirst, of_second, {1, 1});
    }
  };

  __device__ __forceinline__ static bool is_elected() { return uniform(warp_in_warpgroup()) == 0 && elect_one(); }

  __device__ __forceinline__ Assignment& assignment(uint32_t round) const {
    return smem_.assignments[round % kAssignments];
  }

  __device__ __forceinline__ const Assignment& await_assignment(uint32_t round) const {
    smem_.assigned[round % kAssignments].wait(round / kAssignments);
    return assignment(round);
  }

  __device__ __forceinline__ bool has_work(int round) const { return uniform(await_assignment(round).place) >= 0; }

  // Blocks that start together would also pause together between their lists, and leave the path to L2 idle. Several
  // work tiles of one query are better off in step.
  __device__ __forceinline__ void stagger(int keys) const {
    constexpr int kLeastRounds = 8, kPhases = 32, kMostTiles = 64, kTileNanoseconds = 6000;
    if (params_.heads > kTileHeads || params_.strip.size() < kLeastRounds * gridDim.x) return;
    __nanosleep(blockIdx.x * 13 % kPhases * min(tiles_of(keys), kMostTiles) * (kTileNanoseconds / kPhases));
  }

  // The sums of a long sequence outgrow L2. So a list is entered where the first block is in its own, and wraps around,
  // which keeps all blocks near the same keys. That changes the order in which dQ is summed.
  __device__ __forceinline__ void assign(uint32_t round) const {
    Schedule& schedule = *params_.lists.schedule;
    const int place = params_.strip.size() - 1 - atomicAdd(&schedule.taken, 1);  // later queries have longer lists
    const WorkTile work(params_, params_.strip.begin + max(place, 0));
    const int keys = params_.lists.counts[work.query];
    const bool outgrows_l2 = params_.lists.are_scattered != nullptr;
    const uint32_t position = outgrows_l2 ? __ldcv(&schedule.position) : 0;
    if (round == 0) stagger(keys);
    assignment(round) = {work, place, keys, static_cast<int>(position % tiles_of(keys)),
                         outgrows_l2 && params_.lists.are_scattered[work.query]};
    smem_.assigned[round % kAssignments].arrive();
  }

  // When no work is left, this gathers zeros. That spares the loop a branch beside its GEMMs.
  __device__ __forceinline__ KeyGather gather_of(const Assignment& given, int step) const {
    const int* tile_of_list = given.work.list(params_) + Sweep(given).tile_at(step) * kTileKeys;
    return {params_, KeyGather::origin(params_, given.work.batch), KeyGather::fetch(tile_of_list, given.place >= 0)};
  }

  __device__ __forceinline__ void copy_keys(const KeyGather& gather, uint32_t iteration, int part) const {
    Barrier& full_barrier = smem_.key_parts.acquire(2 * iteration + part);
    gather.copy(smem_.keys.atom(part * kPartAtoms).address(), part * kPartWidth, part == 0 ? kPartAtoms : kRest / 64);
    full_barrier.cp_async_arrive();
  }

  __device__ __forceinline__ void gather_keys(int round) {
    const Sweep sweep(assignment(round));
    GradQ<kPartWidth / 2, kRest - kPartWidth / 2> grad_q;
#pragma unroll 1
    for (int step = 1; step <= sweep.tiles; ++step, ++iteration_) {
      const bool is_last = step == sweep.tiles;
      if (is_elected()) {
        if (blockIdx.x == 0) __stcg(&params_.lists.schedule->position, sweep.tile_at(step));
        if (is_last) assign(round + 1);
      }
      const KeyGather gather = gather_of(await_assignment(round + is_last), is_last ? 0 : step);
      smem_.scores.wait(iteration_);
      grad_q.start(rows(smem_.grad_scores), smem_);
      wgmma_wait<1>(grad_q.of_first);
      smem_.key_parts.release(0);
      copy_keys(gather, iteration_ + 1, 0);
      wgmma_wait(grad_q.of_second);
      smem_.key_parts.release(1);
      copy_keys(gather, iteration_ + 1, 1);
    }
    grad_q.write(params_, assignment(round).work);
  }

  // It is infinite for a row whose probabilities are all 0.
  __device__ __forceinline__ float lse_of(const WorkTile& work, int half) const {
    const int head = work.first_head + row_of(half);
    const float lse = params_.lse[work.lse_index(params_, min(head, params_.heads - 1))];
    return head >= params_.heads || lse == -kInfinity ? kInfinity : lse;
  }

  // delta = rowsum(dO * O) - dlse. O waits for dO in the registers that will hold dQ.
  __device__ __forceinline__ void compute_deltas(int round) const {
    constexpr int kSteps = kValueDim / 32;
    const WorkTile work = assignment(round).work;
    const int lane = opaque(lane_index()), feature = lane % kQuad * 8, own_half = lane % 2;
    const auto head_of = [&](int half) { return min(work.first_head + row_of(half), params_.heads - 1); };
    Vector<T> outs[2][kSteps];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4* out = vector_at(params_.out, work.batch, work.token, head_of(half), feature);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) outs[half][step] = {__ldcs(out + kQuad * step)};
    }
    const int head = head_of(own_half);
    const float lse = lse_of(work, own_half), sink = load_or(params_.sink, head, 0);
    const float grad_lse = params_.grad_lse ? params_.grad_lse[work.lse_index(params_, head)] : 0.f;

    float sums[2] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (32 * step % kPartWidth == 0) smem_.heads_full[32 * step / kPartWidth].wait(round);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t offset = smem_.grad_out.moved(smem_.grad_out.offset(row_of(0), feature), 8 * half, 32 * step);
        const Floats<8> left = outs[half][step].unpack(),
                        right = Vector<T>{smem_.grad_out.vectors[offset / 16]}.unpack();
#pragma unroll
        for (int index = 0; index < 8; ++index) sums[half] = fmaf(left[index], right[index], sums[half]);
      }
    }
    for (float& sum : sums) sum = warp_reduce(sum, kQuad);
    const float delta = lse == kInfinity ? 0.f : (own_half ? sums[1] : sums[0]) - grad_lse;
    if (lane % kQuad < 2) smem_.deltas[row_of(own_half)] = delta;
    smem_.deltas_full.arrive();
    if (params_.sink.data && lane % kQuad < 2 && work.first_head + row_of(own_half) < params_.heads)
      params_.sink_terms[int64_t{work.query} * params_.heads + head] = -fast_exp2((sink - lse) * kLog2e) * delta;
    __syncwarp();
  }

  __device__ __forceinline__ void compute_scores(int round) {
    const Sweep sweep(assignment(round));
    const float log2_lse[] = {lse_of(assignment(round).work, 0) * kLog2e, lse_of(assignment(round).work, 1) * kLog2e};
    GradQ<0, kPartWidth / 2> grad_q;
#pragma unroll 1
    for (int step = 0; step < sweep.tiles; ++step, ++iteration_) {
      const auto probs = compute_probs(round, sweep.keys - sweep.tile_at(step) * kTileKeys, log2_lse);
      Accumulator<kTileKeys> grad_probs;
      wgmma<T>(grad_probs, rows(smem_.grad_out), rows(columns_from<kValueDim>(smem_.keys, 0)));
      smem_.deltas_full.wait(round);
      const float deltas[] = {smem_.deltas[row_of(0)], smem_.deltas[row_of(1)]};
      wgmma_wait(grad_probs);
      const auto grad_scores = make_fragment<T, kTileKeys>([&](int half, int slot) {
        return probs(half, slot) * ((grad_probs(half, slot) - deltas[half]) * params_.scale);
      });
      fence_operand(grad_scores);

      // The keys' warpgroup is done with the previous dS, since it has copied these keys.
      Barrier& full_barrier = smem_.scores.acquire(iteration_);
      store_fragment(probs, smem_.probs, opaque(warp_row()));
      store_fragment(grad_scores, smem_.grad_scores, opaque(warp_row()));
      fence_proxy_async();
      full_barrier.arrive();
      grad_q.start(grad_scores, smem_);
      wgmma_wait<1>(grad_q.of_first);
      smem_.key_parts.release(0);
      wgmma_wait(grad_q.of_second);
      smem_.key_parts.release(1);
    }
    grad_q.write(params_, assignment(round).work);
  }

  __device__ __forceinline__ void await_part(int round, int part) const {
    smem_.key_parts.wait(2 * iteration_ + part);
    fence_proxy_async();
    smem_.heads_full[part].wait(round);
  }

  // Only the first `keys` columns are listed.
  __device__ __forceinline__ Fragment<T, kTileKeys> compute_probs(int round, int keys,
                                                                  const float (&log2_lse)[2]) const {
    Accumulator<kTileKeys> scores;
    await_part(round, 0);
    wgmma<T>(scores, rows(columns_from<kPartWidth>(smem_.q, 0)), rows(columns_from<kPartWidth>(smem_.keys, 0)));
    await_part(round, 1);
    wgmma_accumulate<T>(scores, rows(columns_from<kRest>(smem_.q, kPartWidth)),
                        rows(columns_from<kRest>(smem_.keys, kPartWidth)));
    wgmma_wait(scores);
    const float unit = params_.scale * kLog2e;
    scores.for_each([&](float& score, int half, int) { score = fast_exp2(fmaf(score, unit, -log2_lse[half])); });
    if (keys < kTileKeys) {
      const int end = keys - first_column();
      scores.for_each([&](float& prob, int, int slot) { prob = column_distance(slot) < end ? prob : 0.f; });
    }
    const auto probs = to_fragment<T>(scores);
    fence_operand(probs);
    return probs;
  }

  __device__ __forceinline__ void load_heads(int round, int atom) const {
    if (!has_work(round) || !is_elected()) return;
    const WorkTile work = assignment(round).work;
    Barrier& barrier = smem_.heads_full[atom >= kPartAtoms].arrive_expect_tx((1 + (atom < kValueAtoms)) * sizeof(Atom));
    work.load(params_, maps_.q, smem_.q.atom(atom).address(), 64 * atom, 1, barrier);
    if (atom < kValueAtoms)
      work.load(params_, maps_.grad_out, smem_.grad_out.atom(atom).address(), 64 * atom, 1, barrier);
  }

  // An atomic that misses L2 fetches a single line, and holds up those behind it. Where no other block has just visited
  // the keys, fetching their whole rows first saves a quarter of the time. Elsewhere it would add a sixth.
  __device__ __forceinline__ void prefetch_sums(const Assignment& given, int first_slot, int parity) const {
    constexpr int kWarpKeys = kTileKeys / (2 * kWarpgroupWarps);  // the two warpgroups share a tile's keys
    using Row = float4[kHeadDim / 4];
    if (const int slot = first_slot + parity * kWarpKeys + lane_index();
        lane_index() < kWarpKeys && slot < given.keys) {
      const int64_t row = int64_t{given.work.batch} * params_.keys + given.work.list(params_)[slot];
      bulk_prefetch(reinterpret_cast<const Row*>(params_.sums)[row]);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void compute_grad_kv(int round, int parity) {
    const Assignment& given = assignment(round);
    const Sweep sweep(given);
    float* table = params_.terms ? params_.terms + int64_t{given.place} * params_.lists.stride * kHeadDim
                                 : params_.sums + int64_t{given.work.batch} * params_.keys * kHeadDim;
    table = opaque(table + lane_index() % 8 * 4);
#pragma unroll 1
    for (int step = 0; step < sweep.tiles; ++step, ++iteration_) {
      // The terms of an empty slot are zeros. They go to the list's last key, since a predicated atomic is a branch.
      const int first_slot = uniform(sweep.tile_at(step) * kTileKeys + warp_row());
      int targets[2][2];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int slot = first_slot + row_in_warp(index / 2) / 2 * 2 + index % 2;
        const int key = given.work.list(params_)[min(slot, max(sweep.keys - 1, 0))];
        targets[index / 2][index % 2] = opaque(params_.terms ? slot : key);
      }
      if (given.prefetches_sums) prefetch_sums(given, first_slot, parity);
      smem_.scores.wait(iteration_);
#pragma unroll 1
      for (int atom = (parity + kAtoms * iteration_) % 2; atom < kAtoms; atom += 2) {
        Accumulator<64> terms;
        wgmma<T>(terms, columns(smem_.grad_scores), columns(smem_.q, 64 * atom));
        if (atom < kValueAtoms) wgmma_accumulate<T>(terms, columns(smem_.probs), columns(smem_.grad_out, 64 * atom));
        wgmma_wait(terms);
        smem_.scores.release(iteration_, atom + 2 >= kAtoms);
        if (step + 1 == sweep.tiles) {
          sync_warpgroups(1 + parity, 1);
          load_heads(round + 1, atom);
          __syncwarp();
        }
        if (first_slot >= sweep.keys) continue;
        if (params_.terms) {
          for_each_line<kHeadDim>(terms, table + 64 * atom, targets,
                                  [](float* to, const Floats<4>& values) { Vector<float>::pack(values).store(to); });
        } else {
          for_each_line<kHeadDim>(terms, table + 64 * atom, targets, [](float* to, const Floats<4>& values) {
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]), "f"(values[1]),
                         "f"(values[2]), "f"(values[3]));
          });
        }
      }
    }
  }

  const GatherBackwardParams& params_;
  const TensorMaps& maps_;
  SharedStorage& smem_;
  uint32_t iteration_ = 0;
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 1)
    gather_backward(const __grid_constant__ GatherBackwardParams params, const __grid_constant__ TensorMaps maps) {
  Kernel(params, maps).run();
}

}  // namespace

cudaError_t launch_gather_backward(const GatherBackwardParams& params, cudaStream_t stream) {
  TensorMaps maps;
  TORCHWELD_TRY(make_heads_map(maps.q, params, params.q, params.head_dim));
  TORCHWELD_TRY(make_heads_map(maps.grad_out, params, params.grad_out, kValueDim));
  // Sorting has reset the schedule for the first strip.
  if (params.strip.begin > 0) TORCHWELD_TRY(cudaMemsetAsync(params.lists.schedule, 0, sizeof(Schedule), stream));
  return with_variant(params, [&]<class T, int kHeadDim>() {
    using Kernel = Backward<T, kHeadDim>;
    const Grid grid{std::min(params.strip.size(), params.gpu.num_sms), kThreads,
                    sizeof(typename Kernel::SharedStorage)};
    return launch(gather_backward<Kernel>, grid, stream, params, maps);
  });
}

}  // namespace torchweld::sparse_attention
