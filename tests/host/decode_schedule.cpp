// The workers of mla_decode take every tile once, in balanced runs, and the merge finds each partial result.
#include <algorithm>
#include <random>
#include <vector>

#include "check.h"
#include "kernels/mla_decode/schedule.h"

using namespace torchweld;
using namespace torchweld::mla_decode;

namespace {

// Returns the number of pieces that are not whole.
int check_schedule(const std::vector<int>& lengths, int workers, int split_cost) {
  const int requests = lengths.size();
  int tiles = 0, most_tiles = 0;
  for (const int length : lengths) {
    tiles += tiles_of(length);
    most_tiles = std::max(most_tiles, tiles_of(length));
  }
  const Line line = Line::of(requests, tiles, most_tiles, workers, split_cost);
  check(line.share <= ceil_div(tiles + requests * kRequestCost, workers) + split_cost, "runs are balanced");

  std::vector<int> next_tile(requests), last_worker(requests), slot_uses(2 * workers);
  int partials = 0;
  for (int worker = 0; worker < workers; ++worker) {
    Run run{line, worker, 0, 0};
    while (run.first_request < requests &&
           run.first_position + line.cost(lengths[run.first_request]) <= worker * line.share)
      run.first_position += line.cost(lengths[run.first_request++]);
    const auto visit = [&](const Piece& piece) {
      check(piece.tiles.begin == next_tile[piece.request], "pieces follow one another");
      check(piece.tiles.begin == 0 || last_worker[piece.request] == worker - 1, "on adjacent workers");
      check((piece.tiles.begin == 0) == (piece.workers.begin == worker), "from the first");
      check((piece.tiles.end == tiles_of(piece.length)) == (piece.workers.end == worker + 1), "up to the last");
      next_tile[piece.request] = piece.tiles.end;
      last_worker[piece.request] = worker;
      if (piece.is_whole()) return;
      ++partials;
      check(++slot_uses[Piece::slot(worker, piece.tiles.begin == 0)] == 1, "a slot holds one piece");
    };
    run.for_each_piece(requests, [&](int request) { return lengths[request]; }, visit);
  }
  for (int request = 0; request < requests; ++request)
    check(next_tile[request] == tiles_of(lengths[request]), "no tile is left");
  return partials;
}

void check_schedules(int split_cost) {
  std::mt19937 random(0);
  for (int draw = 0; draw < 20000; ++draw) {
    std::vector<int> lengths(1 + random() % (draw % 2 ? 5 : 300));
    const int least = draw % 3 ? 0 : random() % 5000;
    for (int& length : lengths) length = least + random() % (1 << random() % (least ? 8 : 17));
    check_schedule(lengths, 1 + random() % 148, split_cost);
  }
  check(check_schedule(std::vector(128, 4096), 66, split_cost) == 0,
        "equal requests that nearly fill the workers stay whole");
  check(check_schedule({32768}, 132, split_cost) > 120, "one long request fills the GPU");
}

}  // namespace

int main() {
  for (const int split_cost : {4, 8}) check_schedules(split_cost);
}
