// Builds a plan's tables on the device, so that no length reaches the host and a CUDA graph can replay with new ones.
// There is one block of 1024 threads.
#include "kernels/attention/checked_entry.cuh"
#include "kernels/attention/sm90/large_head/common.cuh"
#include "kernels/common/device/block_scan.cuh"

namespace torchweld::attention::large_head {
namespace {

constexpr int kThreads = 1024;

// Each thread takes one problem.
__device__ void number_blocks(const Geometry& geometry, const Tables& tables) {
  int m_blocks = 0, n_blocks = 0;
  for (int first = 0; first <= tables.problems; first += kThreads) {
    const int problem = first + threadIdx.x, entry = problem / tables.rows.k_heads;
    Sequence sequence{};
    if (problem < tables.problems) {
      sequence = checked_entry(geometry, entry);
      if (problem % tables.rows.k_heads == 0) tables.sequences[entry] = sequence;
    }
    const int first_m_block = block_exclusive_sum<kThreads>(
        ceil_div(tables.rows.tiles(sequence.q_length), tables.tiles_in_m_block), m_blocks);
    const int first_n_block = block_exclusive_sum<kThreads>(ceil_div(sequence.k_length, kBlockN), n_blocks);
    if (problem > tables.problems) continue;
    tables.first_m_blocks[problem] = first_m_block;
    tables.first_n_blocks[problem] = first_n_block;
  }
}

// Each thread takes one M block.
__device__ void number_score_blocks(const Band& band, const BackwardPlan& plan) {
  const Tables& tables = plan.tables;
  // Bad bounds can claim too many blocks before their check ends the kernel.
  const int count = min(tables.first_m_blocks[tables.problems], plan.max_m_blocks);
  int64_t total = 0;
  for (int first = 0; first <= count; first += kThreads) {
    const int index = first + threadIdx.x;
    MBlock block{};
    Range seen{};
    if (index < count) {
      block.problem = tables.owner(tables.first_m_blocks, index);
      const Mask mask(band, tables.problem(block.problem).sequence);
      const int first_tile = (index - tables.first_m_blocks[block.problem]) * kBackwardTiles;
      seen = covering(tables.rows.keys_of(mask, first_tile, kBackwardTiles), kBlockN);
      block.first_n_block = tables.first_n_blocks[block.problem] + seen.begin;
    }
    int added = 0;
    block.first_score_block = total + block_exclusive_sum<kThreads>(seen.size(), added);
    total += added;
    if (index <= count) plan.m_blocks[index] = block;
  }
}

__global__ void __launch_bounds__(kThreads) make_forward_tables(const Geometry geometry, const ForwardPlan plan) {
  if (threadIdx.x == 0) *plan.counter = 0;
  number_blocks(geometry, plan.tables);
}

__global__ void __launch_bounds__(kThreads) make_backward_tables(const Geometry geometry, const BackwardPlan plan) {
  number_blocks(geometry, plan.tables);
  __syncthreads();
  number_score_blocks(geometry.band, plan);
  __syncthreads();
  for (int strip = threadIdx.x; strip < plan.strip_count; strip += kThreads)
    plan.strips[strip] = plan.make_strip(strip);
}

}  // namespace

cudaError_t launch_tables(const ForwardParams& params, cudaStream_t stream) {
  return launch(make_forward_tables, {1, kThreads}, stream, params.geometry, params.plan);
}

cudaError_t launch_tables(const BackwardParams& params, cudaStream_t stream) {
  return launch(make_backward_tables, {1, kThreads}, stream, params.geometry, params.plan);
}

}  // namespace torchweld::attention::large_head
