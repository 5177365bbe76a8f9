#include "kernels/gated_delta_rule/sm80/launch.cuh"

template struct torchweld::gated_delta_rule::Sm80<192>;
