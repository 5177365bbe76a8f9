#include "kernels/gated_delta_rule/sm90/launch.cuh"

template struct torchweld::gated_delta_rule::Sm90<128>;
