// How attention_residual deals a row to its threads. Plain C++, so that tests/host can enumerate it.
#pragma once

#include "kernels/attention_residual/statistics.h"
#include "kernels/common/row_plan.h"

namespace torchweld::attention_residual {

// A thread with a narrow row to itself takes several.
constexpr int batch_for(int columns) {
  return columns > kNarrowRow ? 1 : std::clamp(usual_columns(true) / columns, 2, 8);
}

// In 16 bits, a thread may also keep so many staged columns. Fewer idle lanes and more rows under way pay for them.
constexpr int kLightColumns = more_columns(true) - kSparedColumns, kHeavyColumns = more_columns(true) + kSparedColumns;

// The threads that a multiprocessor's registers hold. They take a row of 8192.
constexpr int resident_threads(bool backward, const Dealing& dealing, int element_bytes) {
  if (dealing.columns * dealing.batch <= usual_columns(dealing.is_staged)) return backward ? 512 : 768;
  if (backward) return dealing.is_staged && dealing.batch == 1 && dealing.columns == kLightColumns ? 512 : 384;
  return dealing.is_staged && element_bytes == 2 && dealing.columns < kHeavyColumns ? 640 : 512;
}

// Of the counts of columns with which a multiprocessor holds the most rows, the least.
inline Dealing deal_rows(bool backward, int width, int element_bytes, bool is_aligned) {
  if (width <= kNarrowRow) {
    const int columns = width <= 5 ? width : width <= kShortRow ? kShortRow : kNarrowRow;
    return {columns, true, batch_for(columns)};
  }
  const auto rows_held = [&](const Dealing& dealing) {
    return resident_threads(backward, dealing, element_bytes) / dealing.threads_for(width);
  };
  Dealing best{usual_columns(!is_aligned), !is_aligned};
  const auto consider = [&](int columns) {
    if (const Dealing other{columns, !is_aligned}; rows_held(other) > rows_held(best)) best = other;
  };
  if (element_bytes == 2 && !is_aligned) {
    for (const int columns : {kLightColumns, more_columns(true), kHeavyColumns}) consider(columns);
  } else if (element_bytes == 2 || !is_aligned) {
    consider(more_columns(!is_aligned));
  }
  return best;
}

constexpr int ring_bytes_per_thread(bool backward, const Dealing& dealing, int element_bytes) {
  const int bytes = dealing.ring_bytes(element_bytes);
  return std::max(kRingBytes / resident_threads(backward, dealing, element_bytes) / bytes * bytes,
                  backward ? 2 * dealing.columns * 4 : 0);
}

}  // namespace torchweld::attention_residual
