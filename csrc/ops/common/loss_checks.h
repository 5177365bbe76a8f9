// Checks of the options that the losses share.
#pragma once

#include "ops/common/checks.h"

namespace torchweld {

inline void check_loss_options(const Checks& checks, std::string_view reduction, double label_smoothing, double z_loss,
                               std::optional<double> softcap) {
  checks.that(reduction == "mean" || reduction == "sum" || reduction == "none",
              "reduction must be \"mean\", \"sum\" or \"none\", but got \"", reduction, "\"");
  checks.that(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing must be in [0, 1], but got ",
              label_smoothing);
  checks.at_least_zero("z_loss", z_loss);
  checks.positive("softcap", softcap);
}

}  // namespace torchweld
