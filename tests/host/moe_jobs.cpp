// Every tile of a grouped product is dealt exactly once, and the two blocks of a pair agree on what they share.
#include <map>
#include <tuple>
#include <vector>

#include "check.h"
#include "kernels/moe/jobs.h"

using namespace torchweld;
using namespace torchweld::moe;

namespace {

void check_product(const std::vector<int>& loads, bool sums_rows, int left_columns, int columns, int tile_columns) {
  std::vector<Run> runs, bands;
  int rows = 0;
  for (const int load : loads) {
    const int expert = runs.size();
    runs.push_back({expert, rows, load});
    for (int done = 0; done < load; done += kBandRows)
      bands.push_back({expert, rows + done, std::min(kBandRows, load - done)});
    rows += load;
  }
  Arena arena;
  Routing routing = plan_routing(rows, 1, loads.size(), arena);
  routing.loads = runs.data();
  routing.bands = bands.data();
  const int band_count = bands.size();
  check(band_count <= routing.most_bands, "the bands fit their table");

  // By expert, first row and first column, the tile's height.
  std::map<std::tuple<int, int, int>, int> expected, dealt;
  for (const Run& run : runs) {
    const int first = sums_rows ? 0 : run.first, end = first + (sums_rows ? left_columns : run.rows);
    for (int row = first; row < end; row += kTileRows) {
      for (int column = 0; column < columns; column += tile_columns) {
        expected[{run.expert, row, column}] = std::min(kTileRows, end - row);
      }
    }
  }

  const Jobs jobs(routing, sums_rows, left_columns, columns, tile_columns);
  const int tickets = jobs.tickets(band_count);
  for (int ticket = 0; ticket < tickets; ++ticket) {
    if (jobs.is_blank(ticket, band_count)) continue;
    const Job first = jobs.job(ticket, band_count, 0), second = jobs.job(ticket, band_count, 1);
    check(first.steps == second.steps && first.shares_right == second.shares_right, "a pair runs in step");
    check(!first.shares_right || (first.column == second.column && first.run.expert == second.run.expert),
          "a shared operand is the same");
    for (const Job& job : {first, second}) {
      check(job.steps == ceil_div(sums_rows ? loads[job.run.expert] : left_columns, kSlab), "the sum is whole");
      if (job.height == 0) continue;
      const std::tuple tile{job.run.expert, sums_rows ? job.feature : job.run.first, job.column};
      check(dealt.emplace(tile, job.height).second, "no tile is dealt twice");
    }
  }
  check(dealt == expected, "every tile is dealt");
  check(!jobs.is_blank(tickets, band_count) && jobs.job(tickets, band_count, 0).steps < 0, "the tickets end");
}

}  // namespace

int main() {
  const std::vector<int> all_loads[] = {{0}, {1}, {1, 1, 1}, {0, 128, 129, 0, 256, 257, 384, 385, 0}, {5000, 3}};
  for (const auto& loads : all_loads) {
    for (const int left_columns : {8, 128, 136, 256, 2880}) {
      for (const int columns : {8, 256, 264, 768, 4096, 4104, 14336}) {
        for (const int tile_columns : {64, 128, 256}) {
          check_product(loads, false, left_columns, columns, tile_columns);
          check_product(loads, true, left_columns, columns, tile_columns);
        }
      }
    }
  }
}
