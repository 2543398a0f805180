#include "bindings/head_sweep.h"

#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>

#include "bindings/layout.h"
#include "bindings/product.h"
#include "kernels/matmul/matmul.h"
#include "kernels/reduction/reduction.h"

namespace warpsmith::binding {
namespace {

// Every chunk reads and writes the weight's float32 gradient, so chunks should be long. With as
// many rows as the weight has columns, the logits take no more memory than its gradient soon will.
// A narrow weight gets half as many more: on an H200, 1,024 rows make that product 45% slower.
int64_t rows_in_chunk(int64_t rows, int64_t hidden, int64_t classes) {
  constexpr int64_t kFewestLogits = int64_t{1} << 26;
  constexpr int64_t kShortest = 2048;
  constexpr int64_t kLongEnough = 4096;
  constexpr int64_t kTileRows = 128;
  const int64_t wanted = std::clamp(hidden, smaller(3 * hidden / 2, kShortest), kLongEnough);
  const int64_t most = round_up(larger(wanted, ceil_div(kFewestLogits, classes + 1)), kTileRows);
  return round_up(ceil_div(rows, larger<int64_t>(1, ceil_div(rows, most))), kTileRows);
}

// Every chunk reads and writes the input's float32 gradient, which a K of 4,096 hides.
int64_t classes_in_chunk(int64_t rows, int64_t classes) {
  constexpr int64_t kMostLogits = int64_t{1} << 27;
  constexpr int64_t kLongEnough = 4096;
  constexpr int64_t kTileColumns = 256;
  const int64_t most = larger(kLongEnough, kMostLogits / rows);
  return round_up(ceil_div(classes, ceil_div(classes, most)), kTileColumns);
}

// output = left @ right + bias, by our kernels or, where `auto` expects it to be faster, by cuBLAS.
void multiply(Call& call, const Tensor& left, const Tensor& right, const Tensor& bias,
              Tensor output) {
  matmul::Args args{view_of(left), view_of(right), view_of(output)};
  args.bias = bias.defined() ? bias.const_data_ptr() : nullptr;
  args.allow_tf32 = output.scalar_type() == at::kFloat && tf32_is_allowed();
  if (call.slower(args, matmul::slower_than_cublas) == nullptr) return call.prepare(args);
  bias.defined() ? at::addmm_out(output, bias, left, right) : at::mm_out(output, left, right);
}

// total = left @ right + kept * total, in float32. Only cuBLAS has that epilogue.
void accumulate(Call& call, const Tensor& left, const Tensor& right, int kept, Tensor& total) {
  if (left.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS()) {
    // PyTorch would then give cuBLAS float16 factors and sums for a float32 output.
    const Tensor part = new_tensor(total.sizes(), at::kHalf);
    multiply(call, left, right, {}, part);
    kept != 0 ? total.add_(part) : total.copy_(part);
  } else if (left.scalar_type() == at::kHalf ||
             (left.scalar_type() == at::kBFloat16 && call.facts().compute_capability >= 80)) {
    at::addmm_out(total, total, left, right, at::kFloat, kept);
  } else {
    total.addmm_(left.to(at::kFloat), right.to(at::kFloat), kept);
  }
}

Tensor column_sums(Call& call, const Tensor& matrix) {
  const Tensor sums = new_tensor({1, matrix.size(1)}, at::kFloat);
  call.prepare(reduction::Args{reduction::Function::kSum, view_of(matrix), view_of(sums)});
  return sums[0];
}

}  // namespace

const char* head_refusal(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  if (input.dim() == 0 || weight.dim() != 2) return kShapesDiffer;
  if (bias && !may_equal(bias->sym_sizes(), weight.sym_sizes().slice(0, 1))) return kShapesDiffer;
  return Product{input, weight, true, {}, bias.value_or(Tensor())}.refusal();
}

TensorTriple sweep_head(Call& call, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias, Wanted wanted, ChunkVisitor visit) {
  const at::ScalarType dtype = input.scalar_type();
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  const int64_t classes = weight.size(0);
  const Tensor matrix = input.reshape({rows, input.size(-1)});
  Tensor weights = weight;
  Tensor biases = bias ? bias->contiguous() : Tensor();
  // The products are several times slower on logits whose rows are not aligned. Added classes of
  // zeros get logits of 0, which `visit` does not see, and which so are their own gradients.
  if (const int64_t added = round_up(classes, vector_width(dtype_of(dtype))) - classes;
      added > 0 && wanted != Wanted{}) {
    weights = at::constant_pad_nd(weights, {0, 0, 0, added});
    if (bias) biases = at::constant_pad_nd(biases, {0, added});
  }
  const Tensor of_input = wanted[0] ? new_tensor(matrix.sizes(), dtype) : Tensor();
  Tensor of_weight = wanted[1] ? new_tensor(weights.sizes(), at::kFloat) : Tensor();
  const Tensor of_bias = wanted[2] ? new_tensor({weights.size(0)}, at::kFloat).zero_() : Tensor();
  if (wanted[1] && rows == 0) of_weight.zero_();

  const int64_t length = rows_in_chunk(rows, matrix.size(1), classes);
  const Tensor buffer = new_tensor({smaller(length, rows), weights.size(0)}, dtype);
  if (rows == 0) visit(0, buffer.slice(1, 0, classes));
  for (int64_t first = 0; first < rows; first += length) {
    const Tensor logits = buffer.slice(0, 0, rows - first);
    const Tensor chunk = matrix.narrow(0, first, logits.size(0));
    multiply(call, chunk, weights.t(), biases, logits);
    visit(first, logits.slice(1, 0, classes));
    if (wanted[0]) multiply(call, logits, weights, {}, of_input.narrow(0, first, logits.size(0)));
    if (wanted[1]) accumulate(call, logits.t(), chunk, first > 0 ? 1 : 0, of_weight);
    if (wanted[2]) of_bias.add_(column_sums(call, logits));
  }
  return {wanted[0] ? of_input.view(input.sizes()) : nothing(),
          wanted[1] ? of_weight.slice(0, 0, classes) : nothing(),
          wanted[2] ? of_bias.slice(0, 0, classes) : nothing()};
}

Tensor logits_of(Call& call, const Tensor& input, const Tensor& weight,
                 const OptionalTensor& bias) {
  Tensor logits = new_tensor({input.size(0), weight.size(0)}, input.scalar_type());
  multiply(call, input, weight.t(), bias ? bias->contiguous() : Tensor(), logits);
  return logits;
}

TensorTriple sweep_classes(Call& call, const Tensor& input, const Tensor& weight,
                           const OptionalTensor& bias, int64_t held_rows, Wanted wanted,
                           ChunkVisitor visit) {
  const at::ScalarType dtype = input.scalar_type();
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  const int64_t classes = weight.size(0);
  const Tensor matrix = input.reshape({rows, input.size(-1)});
  const Tensor biases = bias ? bias->contiguous() : Tensor();
  Tensor of_input = wanted[0] ? new_tensor(matrix.sizes(), at::kFloat) : nothing();
  const Tensor of_weight = wanted[1] ? new_tensor(weight.sizes(), dtype) : nothing();
  const Tensor of_bias = wanted[2] ? new_tensor({classes}, at::kFloat) : nothing();
  if (rows == 0 || classes == 0) {
    for (const Tensor& gradient : {of_input, of_weight, of_bias}) gradient.zero_();
  } else {
    const int64_t length = smaller(classes_in_chunk(rows, classes), classes);
    const Tensor buffer = new_tensor({rows * length}, dtype);
    for (int64_t first = 0, count = 0; first < classes; first += count) {
      count = smaller(length, classes - first);
      // Rows that are not aligned are several times slower, so the last few classes go alone.
      if (const int width = vector_width(dtype_of(dtype)); count > width) count -= count % width;
      const Tensor logits = buffer.narrow(0, 0, rows * count).view({rows, count});
      const Tensor part = weight.narrow(0, first, count);
      if (held_rows < rows) {
        // The product's output must begin on a vector, so it may take in a few of the held rows.
        const int64_t top = held_rows - held_rows % vector_width(dtype_of(dtype));
        multiply(call, matrix.slice(0, top), part.t(),
                 bias ? biases.narrow(0, first, count) : Tensor(), logits.slice(0, top));
      }
      visit(first, logits);
      if (wanted[0]) accumulate(call, logits, part, first > 0 ? 1 : 0, of_input);
      if (wanted[1]) multiply(call, logits.t(), matrix, {}, of_weight.narrow(0, first, count));
      if (wanted[2]) of_bias.narrow(0, first, count).copy_(column_sums(call, logits));
    }
  }
  return {wanted[0] ? of_input.to(dtype).view(input.sizes()) : of_input, of_weight, of_bias};
}

}  // namespace warpsmith::binding
