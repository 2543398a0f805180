#include "bindings/heads.h"
#include "bindings/step_op.h"
#include "kernels/attention/append.h"
#include "kernels/attention/step.h"

namespace warpsmith::binding {
namespace {

bool is_fp8_cache(const Tensor& cache) {
  return cache.dtype() == at::kFloat8_e4m3fn;
}

const char* cache_scale_refusal(const Tensor& cache, const OptionalTensor& scale) {
  if (!scale) return nullptr;
  if (scale->device() != cache.device()) return kDifferentDevices;
  const bool fits = is_fp8_cache(cache) && scale->dtype() == at::kFloat && cache.dim() == 4 &&
                    scale->dim() == 1 && may_equal(scale->sym_size(0), cache.sym_size(2));
  return fits ? nullptr : "a scale is not one float32 for each head of an fp8 cache";
}

// Keeps a contiguous copy alive.
struct CacheScale {
  Tensor dense;

  explicit CacheScale(const OptionalTensor& scale)
      : dense(scale ? scale->contiguous() : Tensor()) {}
  const float* data() const { return dense.defined() ? dense.const_data_ptr<float>() : nullptr; }
};

// On an H200, pieces are 5% to 30% faster for one sequence, or for a few keys in all. Otherwise it
// depends on the lengths, which only the GPU knows.
bool is_short(Call& call, const Tensor& table, const Tensor& cache) {
  const int64_t most_keys = table.size(0) == 1 ? 1 << 15 : 1 << 12;
  return call.facts().has_hopper_kernels && table.size(0) <= attention::kMostStepSequences &&
         table.numel() * cache.size(1) <= most_keys;
}

struct PagedAttention
    : Op<PagedAttention, Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                const Tensor&, OptionalScale, OptionalWindow, OptionalScale,
                                const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
                                const OptionalTensor&, std::optional<c10::SymInt>)> {
  static constexpr const char* kName = "paged_attention";
  static constexpr const char* kWithoutBackward = "its gradients come from PyTorch";

  static const char* refusal(const Tensor& query, const Tensor& keys, const Tensor& values,
                             const Tensor& table, const Tensor& lengths, OptionalScale scale,
                             OptionalWindow window, OptionalScale softcap,
                             const OptionalTensor& sinks, const OptionalTensor& key_scale,
                             const OptionalTensor& value_scale, const OptionalTensor& starts,
                             const std::optional<c10::SymInt>& most_queries) {
    if (const char* reason = heads_refusal(query, keys, values, scale, window, is_fp8_cache(keys)))
      return reason;
    if (const char* reason = cache_scale_refusal(keys, key_scale)) return reason;
    if (const char* reason = cache_scale_refusal(values, value_scale)) return reason;
    if (const char* reason = indices_refusal(query, table, 2)) return reason;
    if (const char* reason = indices_refusal(query, lengths, 1)) return reason;
    if (const char* reason = starts ? indices_refusal(query, *starts, 1) : nullptr) return reason;
    if (most_queries && (!starts || TORCH_GUARD_OR_FALSE(most_queries->sym_lt(0))))
      return "the most queries are negative, or come without starts";
    const c10::SymInt sequences = starts ? starts->sym_size(0) - 1 : query.sym_size(0);
    const bool fits = query.dim() == 3 && keys.dim() == 4 &&
                      may_share_heads(query.sym_size(1), keys.sym_size(2)) &&
                      may_equal(table.sym_size(0), sequences) &&
                      may_equal(lengths.sym_size(0), sequences);
    return fits ? scores_refusal(query, query.sym_size(1), softcap, sinks) : kShapesDiffer;
  }

  static Tensor run(Call& call, const Tensor& query, const Tensor& keys, const Tensor& values,
                    const Tensor& table, const Tensor& lengths, OptionalScale scale,
                    OptionalWindow window, OptionalScale softcap, const OptionalTensor& sinks,
                    const OptionalTensor& key_scale, const OptionalTensor& value_scale,
                    const OptionalTensor& starts, const std::optional<c10::SymInt>& most_queries) {
    Tensor output = new_tensor({query.size(0), query.size(1), values.size(3)}, query.scalar_type());
    // A cache is too large to copy for the sake of its alignment.
    const auto readable = [](const Tensor& cache) {
      return cache.stride(3) == 1 ? cache : cache.contiguous();
    };
    const bool reads_table = table.dtype() == at::kInt && table.stride(1) == 1;
    const Tensor ready[] = {with_whole_heads(query), readable(keys), readable(values),
                            reads_table ? table : as_int32(table), as_int32(lengths)};
    const auto as_heads = [&](const Tensor& tokens) {
      return starts ? rearranged(tokens, {-1, 1, 0, 2}) : rearranged(tokens, {0, 1, -1, 2});
    };
    attention::Args args{as_heads(ready[0]),
                         rearranged(ready[1], {0, 2, 1, 3}),
                         rearranged(ready[2], {0, 2, 1, 3}),
                         as_heads(output),
                         scale_for(query, scale),
                         /*causal=*/true,
                         window.value_or(0)};
    const CacheScale of_keys(key_scale);
    const CacheScale of_values(value_scale);
    args.pages = {ready[3].const_data_ptr<int>(),
                  ready[3].stride(0),
                  table.size(1),
                  ready[4].const_data_ptr<int>(),
                  {of_keys.data(), of_values.data()}};
    args.softcap = static_cast<float>(softcap.value_or(0));
    const Tensor dense_sinks = sinks ? sinks->contiguous() : Tensor();
    if (sinks) args.sinks = view_of(dense_sinks);
    if (!starts && (call.variant() ? call.variant() == "pieces" : is_short(call, table, keys))) {
      TensorView unread = view_of(ready[0]);
      unread.sizes[1] = keys.size(2);
      attention::StepArgs step{{{view_of(ready[0]), unread, unread},
                                {view_of(ready[1]), view_of(ready[2])},
                                {},
                                {},
                                view_of(output)},
                               view_of(ready[3]),
                               args.pages->lengths,
                               args.scale,
                               args.softcap};
      if (sinks) step.sinks = {dense_sinks.const_data_ptr(), dtype_of(sinks->scalar_type())};
      step.window = args.window;
      step.is_stored = true;
      if (call.variant() || select(step, call.facts())) {
        call.run(step, attention::kStepVariants);
        return output;
      }
    }
    if (!starts) {
      call.run(args, attention::kVariants);
      return output;
    }
    const Tensor dense_starts = as_int32(*starts);
    args.pages->query_starts = dense_starts.const_data_ptr<int>();
    args.pages->sequences = table.size(0);
    args.pages->most_queries = most_queries ? most_queries->expect_int() : query.size(0);
    call.run(attention::PagedArgs{args}, attention::kVariants);
    return output;
  }
};

// The engine's paged_attention for sequences that share their first pages.
struct AttendInBundles
    : StepOp<AttendInBundles, Tensor(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                     const Tensor&, const Tensor&, int64_t, double, OptionalScale,
                                     const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "_attend_in_bundles";

  static Tensor run(Call& call, const Tensor& query, const Tensor& keys, const Tensor& values,
                    const Tensor& table, const Tensor& lengths, const Tensor& bundles,
                    int64_t most_in_bundle, double scale, OptionalScale softcap,
                    const OptionalTensor& key_scale, const OptionalTensor& value_scale) {
    if (const char* reason = PagedAttention::refusal(query, keys, values, table, lengths, scale, {},
                                                     softcap, {}, key_scale, value_scale, {}, {}))
      throw Declined{reason};
    const int64_t count = query.size(0);
    Tensor output = new_tensor({count, query.size(1), values.size(3)}, query.scalar_type());
    attention::Args args{rearranged(query, {0, 1, -1, 2}), rearranged(keys, {0, 2, 1, 3}),
                         rearranged(values, {0, 2, 1, 3}), rearranged(output, {0, 1, -1, 2}),
                         static_cast<float>(scale)};
    const CacheScale of_keys(key_scale);
    const CacheScale of_values(value_scale);
    args.pages = {dense_data<int>(table, query, at::kInt, table.sizes()),
                  table.size(1),
                  table.size(1),
                  dense_data<int>(lengths, query, at::kInt, {count}),
                  {of_keys.data(), of_values.data()}};
    args.pages->most_queries = most_in_bundle;
    args.pages->bundles = dense_data<attention::Bundle>(bundles, query, at::kInt, {count, 3});
    args.softcap = static_cast<float>(softcap.value_or(0));
    call.run(args, attention::kVariants);
    return output;
  }
};

struct AppendKv : Op<AppendKv, void(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                    const Tensor&, const OptionalTensor&, const OptionalTensor&)> {
  static constexpr const char* kName = "append_kv";
  static constexpr const char* kWithoutBackward = "its gradients come from PyTorch";

  static const char* refusal(const Tensor& keys, const Tensor& values, const Tensor& key_cache,
                             const Tensor& value_cache, const Tensor& slots,
                             const OptionalTensor& key_scale, const OptionalTensor& value_scale) {
    for (const Tensor* tensor : {&keys, &values, &key_cache, &value_cache}) {
      const bool is_cache = tensor != &keys && tensor != &values;
      if (is_cache && is_fp8_cache(*tensor) && tensor->device() == keys.device()) continue;
      if (const char* reason = refusal_beside(keys, *tensor)) return reason;
    }
    if (const char* reason = cache_scale_refusal(key_cache, key_scale)) return reason;
    if (const char* reason = cache_scale_refusal(value_cache, value_scale)) return reason;
    return indices_refusal(keys, slots, 1);
  }

  static void run(Call& call, const Tensor& keys, const Tensor& values, const Tensor& key_cache,
                  const Tensor& value_cache, const Tensor& slots, const OptionalTensor& key_scale,
                  const OptionalTensor& value_scale) {
    for (const Tensor* cache : {&key_cache, &value_cache}) {
      cache->mutable_data_ptr();  // parts it from any tensor that shares it copy-on-write
      cache->unsafeGetTensorImpl()->bump_version();
    }
    const CacheScale of_keys(key_scale);
    const CacheScale of_values(value_scale);
    call.run(attention::AppendArgs{{view_of(keys), view_of(values)},
                                   {view_of(key_cache), view_of(value_cache)},
                                   view_of(slots),
                                   {of_keys.data(), of_values.data()}},
             attention::kAppendVariants);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpsmith, library) {
  register_ops<PagedAttention, AttendInBundles, AppendKv>(library);
}

}  // namespace warpsmith::binding
