// The mainloop of a scan: what one block does for each chunk of a segment. scan.cuh gives its tiling, roles and memory.
#pragma once

#include "kernels/gated_delta_rule/scan_grid.cuh"

namespace torchweld::gated_delta_rule {
namespace {

// A summary keeps nothing but the state at its end.
enum class Scan { kOutputs, kStates, kStateGradients, kSummary, kGradientSummary };

// Solves (I + L diag(b)) X = `tokens` in place and in float32, or the same with L^T if `kTransposed`. A quad holds all
// of a row's tokens. Each step takes one that is solved, the pivot, out of those that are not.
template <bool kTransposed>
__device__ __forceinline__ void substitute(Accumulator<kChunk>& tokens, PackedTriangle& lower,
                                           const float (&beta)[kChunk]) {
  constexpr int kGroup = 2 * kQuad, kGroups = kChunk / kGroup;  // a thread has two tokens of each group
  const int first = opaque(first_column());
#pragma unroll
  for (int iteration = 0; iteration < kGroups; ++iteration) {
    const int group = kTransposed ? kGroups - 1 - iteration : iteration;
#pragma unroll 1
    for (int step = 0; step < kGroup; ++step) {
      const int place = kTransposed ? kGroup - 1 - step : step, pivot = group * kGroup + place;
      const auto written = [&](int half) {
        const float own = place % 2 == 0 ? tokens(half, 2 * group) : tokens(half, 2 * group + 1);
        return beta[pivot] * __shfl_sync(kFullWarpMask, own, place / 2, kQuad);
      };
      const float writes[] = {written(0), written(1)};
#pragma unroll
      for (int slot = 0; slot < tokens.kSlots; ++slot) {
        const int token = first + column_distance(slot), ahead = slot / 2 == group ? token - pivot : slot / 2 - group;
        if (kTransposed ? ahead >= 0 : ahead <= 0) continue;
        const float overlap = kTransposed ? lower(pivot, token) : lower(token, pivot);
        tokens(0, slot) -= overlap * writes[0];
        tokens(1, slot) -= overlap * writes[1];
      }
    }
  }
}

// Stands for the factors that decayed queries and keys do not need.
struct Ones {
  __device__ __forceinline__ float operator[](int /*slot*/) const { return 1; }
};

template <class T, int kKeyDim, Gating kGating, int kValueBlocks, Scan kScan>
class Scanner {
  using Shape = ScanShape<kKeyDim, kGating, kValueBlocks>;
  using SharedStorage = typename Shape::SharedStorage;
  using State = Accumulator<kKeyDim>;
  using Tokens = Accumulator<kChunk>;
  // With few registers to spare, factors are read where they are used.
  using FactorsInMemory = PerColumnInMemory<kChunk>;
  using Factors = std::conditional_t<kHopper && kMaxValueBlocks<kKeyDim> == 2, PerColumn<kChunk>, FactorsInMemory>;

  static constexpr bool kByChannel = kGating == Gating::kChannel;
  static constexpr bool kReversed = kScan == Scan::kStateGradients || kScan == Scan::kGradientSummary;
  static constexpr bool kOutputs = kScan == Scan::kOutputs;
  static constexpr bool kSaves = kScan == Scan::kStates || kScan == Scan::kStateGradients;
  static constexpr bool kNeedsQueries = kOutputs || kReversed;
  // Decayed keys are rounded once more, so the final state needs the deltas' low part wherever the outputs do.
  static constexpr bool kRefinesState = kByChannel && kOutputs;
  static constexpr int kRoundedAtOnce = kKeyDim == 256 ? 64 : kKeyDim;

 public:
  // cppcheck-suppress uninitMemberVar ; the slots are set before the first chunk
  __device__ __forceinline__ Scanner(const Params& params, const Maps& maps, const ScanGrid& grid, const ScanItem& item,
                                     int value_blocks)
      : params_(params),
        maps_(maps),
        grid_(grid),
        item_(item),
        smem_(dynamic_smem<SharedStorage>()),
        warpgroup_(warpgroup_index()),
        warpgroups_(min(kValueBlocks == 1 ? 1 : item.width, value_blocks - item.first_value_block)) {}

  // `entering(item)` and `leaving(item)` give the states, or state gradients, at the two ends of a scan, or null.
  template <class Entering, class Leaving>
  __device__ __forceinline__ void run(const Entering& entering, const Leaving& leaving) {
    if (warpgroups_ <= 0 || item_.segment.count == 0) return;
    if (threadIdx.x == 0) smem_.pipeline.init(warpgroups_ * kWarpgroupWarps);
    sync_after_barrier_init();
    uint32_t iteration = 0;
    if (kHopper && warpgroup_ == kValueBlocks) {
      if constexpr (kValueBlocks > 1) warpgroup_reg_dealloc<40>();
      if (!copies_for(0)) return;
      do {
#pragma unroll 1
        for (int step = 0; step < item_.segment.chunks(); ++step) {
          load_chunk(step, iteration++);
          if constexpr (kSaves) count_saved(step + 1 - Shape::kStages - SavedSteps::kPendingSteps);
        }
      } while (advance());
    } else {
      if constexpr (kValueBlocks > 1) warpgroup_reg_alloc<232>();
      if (warpgroup_ >= warpgroups_) return;
      do {
        compute(entering(item_), leaving, iteration);
      } while (advance());
    }
  }

 private:
  __device__ __forceinline__ bool advance() { return (kOutputs || kSaves) && item_.advance(params_, grid_); }

  // The producer counts for the consumers, whose chain of steps a fence would hold up.
  __device__ __forceinline__ void count_saved(int steps) const {
    if (!params_.plan.saved_steps || !SavedSteps::is_counted(steps, item_.segment.chunks())) return;
    const int key_head = item_.head / params_.sizes.group();
    count_stored(&params_.saved_in_group(steps, item_.segment.span.batch, key_head), warpgroups_);
  }

  template <class Leaving>
  __device__ __forceinline__ void compute(const float* entering, const Leaving& find_leaving, uint32_t& iteration) {
    const Sizes& sizes = params_.sizes;
    State state{};
    // A summary's value blocks past the last value read zeros. From the identity, they become the segment's transition.
    const int transition_block = kScan == Scan::kSummary ? value_block() - sizes.value_blocks() : -1;
    if (transition_block >= 0) {
      state.for_each([&](float& value, int half, int slot) {
        value = column_of(slot) == transition_block * kBlockV + row_of(half);
      });
    } else if (entering) {
      for_each_number(state, value_block(), sizes.value_dim, [&](float& value, int index) { value = entering[index]; });
    }

    const Chunking& chunking = params_.plan.chunking;
    slots_ = kReversed ? chunking.gradient_slots(item_.segment) : chunking.state_slots(item_.segment);
    const int chunks = uniform(item_.segment.chunks());
    const int checkpoint_step = checkpoint_chunk(sizes) - item_.segment.span.first / kChunk;
    const bool keeps_checkpoint = kOutputs && params_.plan.checkpoint && Range{0, chunks}.contains(checkpoint_step);
    // The steps go in two runs, so that their loop needs no branch for the checkpoint.
#pragma unroll 1
    for (int step = 0, end = uniform(keeps_checkpoint ? checkpoint_step : chunks);; end = chunks) {
#pragma unroll 1
      for (; step < end; ++step) take_step(state, step, chunks, iteration++);
      if (!kOutputs || step == chunks) break;
      float* checkpoint = params_.state_in(params_.plan.checkpoint, item_.segment.sequence, item_.head);
      for_each_number(state, value_block(), sizes.value_dim,
                      [&](float& value, int index) { checkpoint[index] = value; });
      // Without this, ptxas assumes that the lanes may have diverged. It then keeps the loop's wgmma descriptors out of
      // the uniform registers, and has to copy them there before each GEMM.
      __syncwarp();
    }

    float* leaving = find_leaving(item_);  // only now, to spare registers
    if (transition_block >= 0)
      leaving = params_.matrix_in(params_.plan.transitions, item_.entry, item_.head, sizes.key_dim);
    if (leaving) {
      for_each_number(state, transition_block >= 0 ? transition_block : value_block(),
                      transition_block >= 0 ? sizes.key_dim : sizes.value_dim,
                      [&](float& value, int index) { leaving[index] = value; });
    }
    store_tile(warpgroup_, [] {});  // frees both outgoing tiles
  }

  __device__ __forceinline__ void take_step(State& state, int step, int chunks, uint32_t iteration) {
    if constexpr (!kHopper) load_chunk(step, iteration);
    const int stage = smem_.pipeline.wait(iteration);
    wgmma_wait(state);  // nothing is pending, but without this ptxas waits again in the middle of the step
    if constexpr (kReversed) {
      step_back(state, stage, chunks - 1 - step);
    } else if (kHopper && kOutputs && kKeyDim <= 128 && can_take_fast_path(stage)) [[likely]] {
      step_on<true>(state, stage, step);
    } else {
      step_on<false>(state, stage, step);
    }
    if constexpr (kSaves) wait_until_stored<2 * SavedSteps::kPendingSteps>();  // A step stores two tiles.
    smem_.pipeline.release(iteration);
  }

  __device__ __forceinline__ int value_block() const { return item_.first_value_block + warpgroup_; }

  // Calls `visit(value, index)` for the numbers that lie within a matrix [key_dim, columns].
  template <class Visit>
  __device__ __forceinline__ void for_each_number(State& state, int value_block, int columns,
                                                  const Visit& visit) const {
    columns = opaque(columns);  // or all these offsets are hoisted out of the loop over segments
    const int column = value_block * kBlockV + row_of(0), first = first_column() * columns + column;
    state.for_each([&](float& value, int half, int slot) {
      if (column + 8 * half < columns && slot / 2 * 8 < params_.sizes.key_dim)
        visit(value, first + column_distance(slot) * columns + 8 * half);
    });
  }

  __device__ __forceinline__ const WyChunk<kGating>& wy_of(int chunk) const {
    return wy_chunk<kGating>(params_, item_.segment.span.batch, item_.segment.first_chunk + chunk, item_.head);
  }

  __device__ __forceinline__ StateTile<kKeyDim>& saved(int chunk) const {
    void* tiles = kReversed ? params_.plan.saved_gradients : params_.plan.saved_states;
    return saved_state<kKeyDim>(params_, tiles, slots_[chunk], item_.head, value_block());
  }

  __device__ __forceinline__ TmaView view(const TensorMap& map) const { return {map, item_.segment.span}; }

  __device__ __forceinline__ void load_chunk(int step, uint32_t iteration) {
    constexpr int kBytes = sizeof(typename Shape::Stage) + sizeof(FactorsOf<kGating>) -
                           !kNeedsQueries * (sizeof(KeyTile<kKeyDim>) + sizeof(PairTile));
    const int chunk = kReversed ? item_.segment.chunks() - 1 - step : step, token = chunk * kChunk;
    const int key_head = item_.head / params_.sizes.group();
    const auto& wy = wy_of(chunk);
    if (kOutputs && params_.plan.progress && chunk % Progress::kGroupChunks == 0) {
      await_count(&params_.finished_in_group(item_.segment.span.batch, chunk, item_.head),
                  min(Progress::kGroupChunks, ceil_div(params_.sizes.tokens, kChunk) - chunk));
    }
    Barrier& full_barrier =
        smem_.pipeline.acquire(iteration).arrive_expect_tx(kBytes - (kValueBlocks - warpgroups_) * sizeof(ValueTile));
    auto& stage = smem_.stages[smem_.pipeline.stage(iteration)];
    if constexpr (kByChannel) {
      bulk_load(bytes_of(stage.k[0]), wy.keys_from_start, full_barrier);
      bulk_load(bytes_of(stage.k[1]), wy.keys_to_end, full_barrier);
      if constexpr (kNeedsQueries) bulk_load(bytes_of(stage.q), wy.queries_from_start, full_barrier);
    } else {
      view(maps_.k).load(stage.k[0], token, key_head, full_barrier);
      if constexpr (kNeedsQueries) view(maps_.q).load(stage.q, token, key_head, full_barrier);
    }
    for (int index = 0; index < (kValueBlocks == 1 ? 1 : warpgroups_); ++index) {
      view(kReversed ? maps_.grad_out : maps_.v)
          .load(stage.values[index], token, item_.head, full_barrier, (item_.first_value_block + index) * kBlockV);
    }
    bulk_load(smem_.factors[smem_.pipeline.stage(iteration)], wy.factors, full_barrier);
    bulk_load(bytes_of(stage.matrices.solve), wy.solve, full_barrier);
    if constexpr (kNeedsQueries) bulk_load(bytes_of(stage.matrices.scores), wy.scores, full_barrier);
    // While the scans leave bandwidth unused, L2 stands in for the third stage, which channel gates have no room for.
    if constexpr (kHopper && kByChannel && kOutputs && kValueBlocks == 1) {
      if (chunk + 2 >= item_.segment.chunks()) return;
      bulk_prefetch(wy_of(chunk + 2));
      view(maps_.v).prefetch_box(token + 2 * kChunk, item_.head, item_.first_value_block * kBlockV);
    }
  }

  // One of the factors that decay the tokens' queries or keys, read as a `Reader` reads.
  template <class Reader>
  __device__ __forceinline__ auto decays(int stage_index, float (ChunkFactors::*which)[kChunk]) const {
    if constexpr (kByChannel) {
      return Ones{};
    } else {
      return Reader(smem_.factors[stage_index].*which);
    }
  }

  __device__ __forceinline__ void store_result(const Fragment<T, kChunk>& tokens, ValueTile& tile, int chunk) const {
    store_fragment<true>(tokens, tile, warp_row());
    store_tile(warpgroup_,
               [&] { view(maps_.result).store(tile, chunk * kChunk, item_.head, value_block() * kBlockV); });
  }

  template <int kColumns, class AnyTile>
  __device__ __forceinline__ static void write_tile(const Accumulator<kColumns>& values, AnyTile& global) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      write_row<T>(values, half, 1.f, [&](int column, const uint4& vector) {
        __stwb(global.vectors + AnyTile::offset(row_of(half), column) / 16, vector);
      });
    }
  }

  template <class Factor>
  __device__ __forceinline__ static Fragment<T, kChunk> scaled(const Tokens& tokens, const Factor& factor) {
    return make_fragment<T, kChunk>([&](int half, int slot) { return tokens(half, slot) * factor(slot); });
  }

  // Starts the state's GEMMs with the keys and, for outputs, the queries. Then saves the state and decays it.
  __device__ __forceinline__ void recall(State& state, int stage_index, int chunk, Tokens& by_keys,
                                         Tokens& by_queries) const {
    const auto& stage = smem_.stages[stage_index];
#pragma unroll
    for (int part = 0; part < kKeyDim / kRoundedAtOnce; ++part) {
      const auto start = [&](Tokens& product, const auto& rounded, const KeyTile<kKeyDim>& tile) {
        const auto operand = rows(part_of<kRoundedAtOnce>(tile, part));
        part == 0 ? wgmma<T>(product, rounded, operand) : wgmma_accumulate<T>(product, rounded, operand);
      };
      if (part > 0) wgmma_wait(by_keys);  // frees the registers of the part before
      const auto columns_of_state = part_of<kRoundedAtOnce>(state, part);
      const auto rounded = to_fragment<T>(columns_of_state);
      if constexpr (kSaves && kHopper) {
        store_fragment(rounded, part_of<kRoundedAtOnce>(smem_.outgoing[warpgroup_].state, part), warp_row());
      } else if constexpr (kSaves) {
        write_tile(columns_of_state, part_of<kRoundedAtOnce>(saved(chunk), part));
      }
      start(by_keys, rounded, kReversed ? stage.to_end() : stage.from_start());
      if constexpr (kOutputs) start(by_queries, rounded, stage.q);
    }
    if constexpr (kSaves && kHopper) {
      store_tile(warpgroup_, [&] { bulk_store(saved(chunk), smem_.outgoing[warpgroup_].state); });
    }
    if constexpr (kByChannel) {
      const PerColumnInMemory<kKeyDim> decay(smem_.factors[stage_index].decays);
      state.for_each([&](float& value, int, int slot) { value *= decay[slot]; });
    } else {
      const float decay = smem_.factors[stage_index].chunk_decay();
      state.for_each([&](float& value, int, int) { value *= decay; });
    }
  }

  // With beta above 1, deltas are large and alternate in sign, and 16 bits are too few for their sum.
  __device__ __forceinline__ static bool overshoots(const FactorsOf<kGating>& factors) {
    return __any_sync(kFullWarpMask, fmaxf(factors.beta[lane_index()], factors.beta[kWarpSize + lane_index()]) > 1);
  }

  // Adds the product of `right` with what `scaled(tokens, factor)` loses to rounding.
  template <class Sum, class Factor, class Right>
  __device__ __forceinline__ static void add_low_part(Sum& sum, const Tokens& tokens, const Factor& factor,
                                                      const Right& right) {
    const auto high = scaled(tokens, factor);
    const auto low = make_fragment<T, kChunk>(
        [&](int half, int slot) { return tokens(half, slot) * factor(slot) - high(half, slot); });
    wgmma_accumulate<T>(sum, low, right);
    wgmma_wait(sum);
  }

  __device__ __forceinline__ static bool needs_substitution(const ChunkMatrices& matrices) {
    return __any_sync(kFullWarpMask, triangle_in(matrices).is_present());
  }

  // Forward waits for its chain of steps, so most chunks take a fast path: a copy of the step that has no branch. Keys
  // wider than 128 leave no registers for that.
  __device__ __forceinline__ bool can_take_fast_path(int stage_index) const {
    return !(needs_substitution(smem_.stages[stage_index].matrices) | overshoots(smem_.factors[stage_index]));
  }

  // On Hopper, substitution ends a step in its own branch, because ptxas serialises all of a kernel's GEMMs if one
  // is pending where two branches join. For the same compiler, forming R before the branch costs 32 more registers.
  template <bool kFastPath>
  __device__ __forceinline__ void step_on(State& state, int stage_index, int chunk) {
    const auto& stage = smem_.stages[stage_index];
    const auto& factors = smem_.factors[stage_index];

    Tokens deltas, out;
    recall(state, stage_index, chunk, deltas, out);
    if constexpr (kOutputs && kKeyDim > 128) wgmma_wait(deltas, out);
    const auto values = load_fragment<T, true>(stage.values[warpgroup_], warp_row());
    const Factors beta(factors.beta);
    const auto from_start = decays<Factors>(stage_index, &ChunkFactors::key_from_start);
    const bool substitutes = !kFastPath && needs_substitution(stage.matrices);
    const bool adds_low_part = !kFastPath && kOutputs && overshoots(factors);
    const auto form_residuals = [&] {
      deltas.for_each([&](float& value, int half, int slot) { value = values(half, slot) - value * from_start[slot]; });
    };

    wgmma_wait<kOutputs ? 1 : 0>(deltas);
    if (substitutes) [[unlikely]] {
      wgmma_wait(deltas);
      form_residuals();
      substitute<false>(deltas, triangle_in(stage.matrices), factors.beta);
      const FactorsInMemory beta_again(factors.beta);
      const auto to_end = decays<FactorsInMemory>(stage_index, &ChunkFactors::key_to_end);
      const auto written = [&](int slot) { return beta_again[slot] * to_end[slot]; };
      if constexpr (!kRefinesState) add_low_part(state, deltas, written, columns(stage.to_end()));
      if constexpr (kHopper) return write_deltas(state, deltas, out, beta_again, true, stage_index, chunk);
    } else {
      form_residuals();
      wgmma_accumulate<T>(deltas, scaled(deltas, [&](int slot) { return -beta[slot]; }), rows(stage.matrices.solve));
    }
    write_deltas(state, deltas, out, beta, adds_low_part || substitutes, stage_index, chunk);
  }

  // The rest of a step, from U, which may be pending. `out` holds Q S.
  template <class AnyFactors>
  __device__ __forceinline__ void write_deltas(State& state, Tokens& deltas, Tokens& out, const AnyFactors& beta,
                                               bool adds_low_part, int stage_index, int chunk) {
    const auto& stage = smem_.stages[stage_index];
    const auto& factors = smem_.factors[stage_index];
    auto& outgoing = smem_.outgoing[warpgroup_];
    if constexpr (kOutputs) {
      const auto query_from_start = decays<AnyFactors>(stage_index, &ChunkFactors::query_from_start);
      wgmma_wait<1>(out);
      out.for_each([&](float& value, int, int slot) { value *= query_from_start[slot]; });
    }
    const auto to_end = decays<AnyFactors>(stage_index, &ChunkFactors::key_to_end);

    wgmma_wait(deltas);
    if constexpr (kOutputs) {
      if (adds_low_part) {
        const FactorsInMemory beta_again(factors.beta);
        add_low_part(out, deltas, [&](int slot) { return beta_again[slot]; }, rows(stage.matrices.scores));
        if constexpr (kRefinesState)
          add_low_part(state, deltas, [&](int slot) { return beta_again[slot]; }, columns(stage.to_end()));
      }
      wgmma_accumulate<T>(out, scaled(deltas, [&](int slot) { return beta[slot]; }), rows(stage.matrices.scores));
      if constexpr (kKeyDim == 256) wgmma_wait(out);
    }
    wgmma_accumulate<T>(state, scaled(deltas, [&](int slot) { return beta[slot] * to_end[slot]; }),
                        columns(stage.to_end()));
    if constexpr (kOutputs) {
      wgmma_wait<1>(out);
      // On Hopper, results alternate between their own tile and the room of the state, which is not saved here.
      store_result(to_fragment<T>(out), reinterpret_cast<ValueTile*>(&outgoing)[kHopper ? chunk % 2 : 0], chunk);
    } else if constexpr (kSaves) {
      store_fragment<true>(to_fragment<T>(deltas), outgoing.tokens, warp_row());
      store_tile(warpgroup_, [&] {
        view(maps_.deltas)
            .store(outgoing.tokens, chunk * kChunk, head_of_deltas(params_, item_.head, value_block()), 0);
      });
    }
    wgmma_wait(state);
  }

  // With D the gradient of the leaving state:  Y = P^T dO + exp(c_last - c) K D,  Z = Y - M^T (b Y),
  // D_entering = exp(c_last) D + Q^T (exp(c) dO) - K^T (exp(c) b Z).  The gradient of v is b Z.
  __device__ __forceinline__ void step_back(State& grad_state, int stage_index, int chunk) {
    const auto& stage = smem_.stages[stage_index];
    const auto& factors = smem_.factors[stage_index];

    Tokens z;
    recall(grad_state, stage_index, chunk, z, z);
    const auto grad_out = load_fragment<T, true>(stage.values[warpgroup_], warp_row());
    const auto to_end = decays<Factors>(stage_index, &ChunkFactors::key_to_end);
    const bool substitutes = needs_substitution(stage.matrices);

    wgmma_wait(z);
    z.for_each([&](float& value, int, int slot) { value *= to_end[slot]; });
    wgmma_accumulate<T>(z, grad_out, columns(stage.matrices.scores));
    const auto query_from_start = decays<Factors>(stage_index, &ChunkFactors::query_from_start);
    const Factors beta(factors.beta);
    const auto decayed = [&](int half, int slot) { return grad_out(half, slot) * query_from_start[slot]; };
    wgmma_accumulate<T>(grad_state, kByChannel ? grad_out : make_fragment<T, kChunk>(decayed), columns(stage.q));

    wgmma_wait<1>(z);
    if (substitutes) [[unlikely]] {
      wgmma_wait(grad_state);
      substitute<true>(z, triangle_in(stage.matrices), factors.beta);
      const FactorsInMemory beta_again(factors.beta);
      const auto from_start = decays<FactorsInMemory>(stage_index, &ChunkFactors::key_from_start);
      add_low_part(
          grad_state, z, [&](int slot) { return -beta_again[slot] * from_start[slot]; }, columns(stage.from_start()));
      if constexpr (kHopper) return write_z(grad_state, z, beta_again, stage_index, chunk);
    } else {
      wgmma_accumulate<T>(z, scaled(z, [&](int slot) { return -beta[slot]; }), columns(stage.matrices.solve));
    }
    write_z(grad_state, z, beta, stage_index, chunk);
  }

  // The rest of a step back, from Z, which may be pending.
  template <class AnyFactors>
  __device__ __forceinline__ void write_z(State& grad_state, Tokens& z, const AnyFactors& beta, int stage_index,
                                          int chunk) {
    const auto& stage = smem_.stages[stage_index];
    const auto from_start = decays<AnyFactors>(stage_index, &ChunkFactors::key_from_start);

    wgmma_wait(z, grad_state);
    wgmma_accumulate<T>(grad_state, scaled(z, [&](int slot) { return -beta[slot] * from_start[slot]; }),
                        columns(stage.from_start()));
    if constexpr (kSaves) {
      store_result(scaled(z, [&](int slot) { return scan_applies<T>(beta[slot]) ? beta[slot] : 1.f; }),
                   smem_.outgoing[warpgroup_].tokens, chunk);
    }
    wgmma_wait(grad_state);
  }

  const Params& params_;
  const Maps& maps_;
  const ScanGrid& grid_;
  ScanItem item_;
  Slots slots_;
  SharedStorage& smem_;
  const int warpgroup_, warpgroups_;
};

}  // namespace
}  // namespace torchweld::gated_delta_rule
