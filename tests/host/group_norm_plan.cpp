// The launch shapes of group norm are legal, cover the input once, and read it once where it can stay on the chip.
#include <vector>

#include "check.h"
#include "kernels/group_norm/planning.h"

namespace {

using namespace torchweld;
using namespace torchweld::group_norm;

constexpr Hardware kHopper{132, 8, 227 * 1024}, kPartOfHopper{16, 8, 227 * 1024}, kAmpere{84, 1, 99 * 1024};

void check_plan(const Sizes& sizes, bool backward, const Hardware& hardware) {
  const Plan plan = plan_launch(sizes, backward, hardware);
  check(plan.threads % 32 == 0 && plan.threads <= kMaxThreads, "a block is whole warps, and not too many");
  check(plan.lanes >= 1 && plan.columns() * plan.lanes <= plan.threads, "every column has its lanes");
  check(plan.smem_bytes() <= hardware.smem_bytes, "shared memory fits");
  check(plan.tile_channels % plan.column_channels == 0, "a tile is whole columns");
  if (plan.layout == Layout::kPixelVectors) check(std::has_single_bit(unsigned(plan.lanes)), "lanes can shuffle");
  if (plan.fused) {
    check(plan.cluster() <= hardware.max_cluster_size, "the splits fit a cluster");
    check(plan.splits <= planning::reliable_blocks(plan, hardware), "the splits run at once beside a collective");
    check(plan.layout != Layout::kChannelScalars, "the kernel exists");
    check(plan.parts() <= std::min(plan.group_channels, plan.threads / 32), "each part has a place and a warp");
    check(plan.tile_channels % sizes.group_channels() == 0, "a fused tile is whole groups");
  }
  if (plan.fused && plan.smem_vectors > 0) {
    const int64_t tile_bytes = int64_t{plan.tile_channels} * plan.tile_pixels * size_of(sizes.dtype) * (1 + backward);
    check(plan.smem_tile_bytes() >= tile_bytes, "the stash holds the tile");
  }

  // Tiles follow each other through the pixels, then the channels, then the samples.
  int channel = 0, pixel = 0;
  for (int block = 0; block < plan.channel_tiles * plan.splits; ++block) {
    const Tile tile(sizes, plan, block);
    check(tile.sample == 0 && tile.channels.begin == channel && tile.pixels.begin == pixel, "tiles leave no gap");
    check(tile.channels.size() > 0 && tile.pixels.size() > 0, "no tile is empty");
    pixel = tile.pixels.end % sizes.pixels;
    if (pixel == 0) channel = tile.channels.end;
  }
  check(channel == sizes.channels && pixel == 0, "tiles reach the end");
  check(Tile(sizes, plan, plan.channel_tiles * plan.splits).sample == 1, "the next tile starts the next sample");
}

void check_row_plan(const Sizes& sizes) {
  const ShortRowPlan plan = plan_short_rows(sizes, kHopper);
  if (plan.threads_per_row == 0) return;
  check(sizes.pixels == 1 && std::has_single_bit(unsigned(plan.threads_per_row)) && plan.threads_per_row <= 32,
        "a row's lanes can shuffle");
  check(plan.threads_per_row * plan.load_size >= sizes.group_channels() && sizes.group_channels() % plan.load_size == 0,
        "it holds a row");
  const int64_t run = int64_t{plan.iterations} * (kRowThreads / plan.threads_per_row);
  check(plan.sample_chunks == ceil_div(sizes.batch, run), "the chunks just cover the batch");
}

void check_every_kind_of_call(int batch, int groups, int group_channels, int pixels) {
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat32}) {
    for (const bool channels_last : {false, true}) {
      const Sizes sizes{batch, groups * group_channels, pixels, groups, channels_last, dtype};
      check_row_plan(sizes);
      for (const bool backward : {false, true}) {
        check_plan(sizes, backward, kHopper);
        check_plan(sizes, backward, kPartOfHopper);
        check_plan(sizes, backward, kAmpere);
      }
    }
  }
}

void check_waves(int clusters, int resident, int cluster) {
  const int tiles = clusters * cluster;
  const Waves waves = plan_waves(tiles, resident * cluster);
  std::vector<int> takers(tiles);
  for (uint32_t block = 0; block < waves.grid_blocks(); ++block) {
    const uint32_t wave = waves.by_blocks.quotient(block), first = waves.starts[wave] + block % waves.blocks;
    check(wave < waves.count && first < waves.starts[wave + 1], "each block has a tile");
    check(first % cluster == block % cluster, "a block's rank in its cluster is its split");
    for (uint32_t tile = first; tile < waves.starts[wave + 1]; tile += waves.blocks) ++takers[tile];
  }
  check(std::count(takers.begin(), takers.end(), 1) == tiles, "each tile is taken once");
}

Plan image_plan(int batch, int channels, int side, bool channels_last, const Hardware& hardware = kHopper) {
  return plan_launch({batch, channels, side * side, 32, channels_last, Dtype::kBFloat16}, true, hardware);
}

}  // namespace

int main() {
  for (const int batch : {1, 16, 70000}) {
    for (const int groups : {1, 3, 32, 1000}) {
      for (const int group_channels : {1, 2, 5, 8, 10, 30, 80, 128, 513, 2056}) {
        for (const int pixels : {1, 2, 7, 8, 9, 49, 1024, 4099, 16384, 1 << 20}) {
          if (int64_t{groups} * group_channels * pixels < 1LL << 30)
            check_every_kind_of_call(batch, groups, group_channels, pixels);
        }
      }
    }
  }
  for (int clusters = 1; clusters < 700; ++clusters) {
    for (const int resident : {1, 30, 132}) check_waves(clusters, resident, clusters % 2 == 0 ? 1 : 8);
  }
  check_every_kind_of_call(1, 1, 1, 1 << 29);
  check_every_kind_of_call(1, 1, 1 << 29, 1);

  check(plan_short_rows({32768, 512, 1, 4, true, Dtype::kBFloat16}, kHopper).threads_per_row == 16,
        "a per-head norm goes by rows");
  check(image_plan(16, 320, 128, false).fused, "a cluster holds a group of 640 KB");
  check(!image_plan(16, 320, 128, false, kAmpere).fused, "one block cannot");
  check(image_plan(16, 1280, 32, true).fused, "small images are read once in either layout");
  check(image_plan(2, 128, 1024, false).splits == 256, "a group of 16 MB is cut evenly");
  check(!image_plan(2, 128, 1024, false, kPartOfHopper).fused, "a part of it cannot");
  check(!image_plan(2, 256, 1024, false).fused, "one of 32 MB is read twice");
  const Plan sampled = plan_launch({1, 41, 151 * 153, 1, false, Dtype::kBFloat16}, false, kHopper);
  check(!sampled.fused && sampled.splits > 1, "the registry's long-wide-groups cuts channels that are read twice");
  check(image_plan(1, 32, 4, false).splits == 1, "a tiny input needs no cluster");
  const Plan single = image_plan(1, 128, 512, true);
  check(single.channel_tiles * single.splits >= 2 * kHopper.num_sms, "one large sample fills the GPU");
}
