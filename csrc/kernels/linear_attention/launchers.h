#pragma once

#include "kernels/linear_attention/delta_rule.h"

namespace warpsmith::linear_attention {

// Each takes a plan whose problem points into the workspace.
Status launch_recurrent(const Plan& plan, Stream stream);
Status launch_recurrent_gradients(const Plan& plan, Stream stream);
Status launch_chunked(const Plan& plan, Stream stream);
Status launch_wgmma(const Plan& plan, Stream stream);
Status launch_totals(const Plan& plan, Stream stream);

// Contiguous results, each with `token` elements for a token.
struct Results {
  Heads tensors[5];
};

// Comes last, and does nothing unless the sequences are packed.
Status launch_blanks(const Sequences& sequences, const Results& results, Stream stream);

}  // namespace warpsmith::linear_attention
