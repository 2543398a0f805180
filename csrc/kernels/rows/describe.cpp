#include "kernels/rows/rows.h"

namespace warpsmith::rows {

Walk walk_of_rows(const TensorView& view, int along) {
  Walk rows;
  for (const int dim : logical_order(view.rank())) {
    if (dim != along) rows.append(view.sizes[dim], view.strides[dim]);
  }
  return rows;
}

Source source_of(const TensorView& view, const Walk& walk, int along) {
  return {view.data, walk.indexer(), view.span(), view.strides[along], walk.axis(0).stride};
}

bool has_vector_rows(const TensorView& view) {
  const int last = view.rank() - 1;
  const int width = vector_width(view.dtype);
  return view.strides[last] == 1 && view.sizes[last] % width == 0 &&
         is_aligned(view.data, kVectorBytes) &&
         walk_of_rows(view, last).strides_are_multiples_of(width);
}

bool is_dense(const TensorView& view) {
  return view.is_contiguous() && is_aligned(view.data, kVectorBytes);
}

bool can_be_output(const TensorView& view) {
  const int last = view.rank() - 1;
  return (view.strides[last] == 1 || view.sizes[last] == 1) && walk_of_rows(view, last).rank() <= 1;
}

Selection<Situation> describe(const Inputs& inputs, const TensorView* output,
                              const DeviceFacts& facts, Problem& problem) {
  const TensorView& model = output != nullptr ? *output : inputs[0];
  const int last = model.rank() - 1;
  if (last < 0) return Refusal{"the tensors have no dimension"};
  if (!is_floating(model.dtype)) return Refusal{"the dtype is not float32, float16 or bfloat16"};
  if (model.sizes[last] > kWidest) return Refusal{"a row has more than 2^30 elements"};

  const Walk output_rows = walk_of_rows(model, last);
  problem.output = output != nullptr ? output->data : nullptr;
  problem.output_row_gap = output_rows.axis(0).stride;
  problem.rows = output_rows.count();
  problem.width = model.sizes[last];

  Situation situation{facts, inputs.size(), size_of(model.dtype), vector_width(model.dtype)};
  situation.aligned_rows = situation.even_vectors = has_vector_rows(model);
  situation.dense = is_dense(model);
  for (int i = 0; i < inputs.size(); ++i) {
    const TensorView& input = inputs[i];
    if (input.sizes != model.sizes || input.dtype != model.dtype) {
      return Refusal{"the tensors differ in dtype or shape"};
    }
    const Walk walk = walk_of_rows(input, last);
    if (!walk.fits_indexer()) return kTooManyAxes;
    situation.dense = situation.dense && is_dense(input);
    problem.inputs[i] = source_of(input, walk, last);
    situation.even_vectors = situation.even_vectors && walk.rank() <= 1 && has_vector_rows(input);
  }
  return situation;
}

}  // namespace warpsmith::rows
