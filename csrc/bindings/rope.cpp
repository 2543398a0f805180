#include "kernels/rope/rope.h"

#include "bindings/layout.h"
#include "bindings/op.h"

namespace warpsmith::binding {
namespace {

// The tables fit [B, S, R], perhaps without B or with a B of 1.
bool fits(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin) {
  if (q.dim() != 4 || k.dim() != 4 || cos.dim() < 2 || cos.dim() > 3) return false;
  for (const int dim : {0, 2, 3}) {
    if (!may_equal(q.sym_size(dim), k.sym_size(dim))) return false;
  }
  const c10::SymInt rotated = cos.sym_size(-1);
  return may_equal(cos.sym_sizes(), sin.sym_sizes()) &&
         may_equal(cos.sym_size(-2), q.sym_size(2)) && may_equal(rotated % 2, 0) &&
         TORCH_GUARD_OR_TRUE(rotated.sym_le(q.sym_size(3))) &&
         (cos.dim() == 2 || may_equal(cos.sym_size(0), 1) ||
          may_equal(cos.sym_size(0), q.sym_size(0)));
}

template <class Self, bool Transposed>
struct Rotation
    : Op<Self, TensorPair(const Tensor&, const Tensor&, const Tensor&, const Tensor&, bool)> {
  static const char* refusal(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                             bool /*interleaved*/) {
    for (const Tensor* tensor : {&q, &k, &cos, &sin}) {
      if (const char* reason = refusal_beside(q, *tensor)) return reason;
    }
    if (k.dtype() != q.dtype()) return "the queries and the keys have different dtypes";
    if (wants_gradient(cos) || wants_gradient(sin))
      return "the tables' gradients come from PyTorch";
    return fits(q, k, cos, sin) ? nullptr : kShapesDiffer;
  }

  static TensorPair run(Call& call, const Tensor& q, const Tensor& k, const Tensor& cos,
                        const Tensor& sin, bool interleaved) {
    const bool are_narrow = cos.dtype() == q.dtype() && sin.dtype() == q.dtype();
    const Tensor tables[] = {are_narrow ? cos : cos.to(at::kFloat),
                             are_narrow ? sin : sin.to(at::kFloat)};
    const Dims sizes{q.size(0), q.size(2), cos.size(-1)};
    Tensor rotated_q = empty_laid_out_like({q}, q.sizes(), q.scalar_type());
    Tensor rotated_k = empty_laid_out_like({k}, k.sizes(), k.scalar_type());
    call.run(rope::Args{{view_of(q), view_of(k)},
                        {view_of(rotated_q), view_of(rotated_k)},
                        broadcast_view(view_of(tables[0]), sizes),
                        broadcast_view(view_of(tables[1]), sizes),
                        interleaved,
                        Transposed},
             rope::kVariants);
    return {rotated_q, rotated_k};
  }
};

struct RopeBackward : Rotation<RopeBackward, true> {
  static constexpr const char* kName = "_rope_backward";
};

struct Rope : Rotation<Rope, false> {
  static constexpr const char* kName = "rope";
  static void save(Context& context, const TensorPair& /*outputs*/, const Tensor& /*q*/,
                   const Tensor& /*k*/, const Tensor& cos, const Tensor& sin, bool interleaved) {
    context.save_for_backward({cos, sin});
    context.saved_data["interleaved"] = interleaved;
  }
  static Gradients backward(Context& context, const Gradients& grads) {
    const auto tables = context.get_saved_variables();
    auto [of_q, of_k] =
        RopeBackward::call(grads[0], grads[1], tables[0], tables[1],
                           context.saved_data["interleaved"].toBool(), saved_variant(context));
    return {of_q, of_k};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<Rope, RopeBackward>(library);
}

}  // namespace warpsmith::binding
